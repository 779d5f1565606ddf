"""A quantizer for `transformers.exporters` that runs the whole post-training pipeline."""

import copy
from collections.abc import Iterable

import torch
from torch.export import ShapesCollection
from torch.fx import GraphModule
from transformers.exporters.configs import ExportFormat
from transformers.exporters.quantizers.base import ExportQuantizer as BaseQuantizer

from . import api
from .config.constraints import DEFAULT_MIN_SQNR
from .config.recipe import RecipeLike
from .export.lowering import create_dim
from .program.inputs import get_input_specs
from .result import Result
from .utils.upstream import pytree


class ExportQuantizer(BaseQuantizer):
    """Quantizes the graph of a `DynamoConfig` or an `ExecutorchConfig` with `edgequant.quantize`.

    Args:
        calibration_dataset: Dicts of the model's inputs.
        target: As for `quantize`.
        recipe: Likewise.
        min_sqnr: Likewise.

    Attributes:
        results: The `Result` of each graph that was quantized, for its report.
    """

    quantizes_fx_graph = True
    supported_formats = (ExportFormat.DYNAMO, ExportFormat.EXECUTORCH)

    def __init__(
        self,
        calibration_dataset: Iterable[dict[str, object]] | None = None,
        target: object = "xnnpack",
        recipe: RecipeLike = None,
        min_sqnr: float | None = DEFAULT_MIN_SQNR,
    ) -> None:
        super().__init__(calibration_dataset)
        self.target, self.recipe, self.min_sqnr = target, recipe, min_sqnr
        self.results: list[Result] = []

    def quantize(
        self, model: GraphModule, sample_inputs: dict[str, object], export_format: ExportFormat
    ) -> GraphModule:
        inputs, shapes = copy.deepcopy(dict(sample_inputs)), ShapesCollection()
        for spec, value in zip(
            get_input_specs(model.graph), pytree.tree_leaves(inputs), strict=True
        ):
            if spec and None in spec.shape:
                shapes[value] = [create_dim(*bounds) for bounds in spec.bounds]
        program = torch.export.export(model, (), inputs, dynamic_shapes=shapes or None)
        data = self.traced_calibration(sample_inputs)
        result = api.quantize(program, data, self.target, self.recipe, min_sqnr=self.min_sqnr)
        assert isinstance(result, Result)
        self.results.append(result)
        return result.copy_module()
