"""The `Quantizer` that `prepare_pt2e` takes."""

from torch.export import ExportedProgram
from torch.fx import GraphModule
from torchao.quantization.pt2e import quantizer as torchao

from ..backend.registry import get_target
from ..config.constraints import DEFAULT_MIN_SQNR
from ..config.recipe import Recipe, RecipeLike
from ..errors import EdgequantError
from ..graph.pass_manager import run_passes
from ..passes.qdq import get_fusions
from ..pipeline.preprocessing import plan_graph, preprocess_program, rewrite_graph
from ..planning.config import Plan
from .annotation import annotate_graph
from .batch_norm_folds import check_batch_norm_folds
from .converter import Converter
from .recorder import attach_recorder

# Set in the `meta` of a loop's body, for which `prepare_pt2e` calls the quantizer again.
_IS_BODY = "edgequant_is_body"


class Quantizer(torchao.Quantizer):  # type: ignore[misc]
    """A PT2E quantizer. It keeps no state between calls, so one serves any number of models.

    Args:
        target: A target's name, a `Target` or an Arm compile spec.
        recipe: A preset, a `Recipe` or a TOML file. With none, formats follow from the graph.
        qat: Whether it is for `prepare_qat_pt2e`.
        min_sqnr: If an output has fewer decibels at `convert_pt2e`, the post-training algorithms
            run, and without a recipe the search too. `None` converts without measuring.
        distributed: Whether `convert_pt2e` merges the calibration results of all ranks of an
            initialized `torch.distributed` process group.
    """

    def __init__(
        self,
        target: object = "xnnpack",
        recipe: RecipeLike = None,
        *,
        qat: bool = False,
        min_sqnr: float | None = DEFAULT_MIN_SQNR,
        distributed: bool = True,
    ) -> None:
        super().__init__()
        self.target, self.recipe, self.qat = get_target(target), Recipe.of(recipe), qat
        self.min_sqnr, self.distributed = min_sqnr, distributed
        self.recipe.check_formats(self.target.presets)

    def preprocess(self, program: ExportedProgram | GraphModule) -> GraphModule:
        """Return a new module for `prepare_pt2e`, with its batch norms folded correctly."""
        return preprocess_program(program, self.target, self.qat)

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        """Apply the target's float passes to `model`, in place."""
        if _IS_BODY in model.meta:
            return model
        check_batch_norm_folds(model)
        rewrite_graph(model, self.target, self.qat)
        for body in model.modules():
            if isinstance(body, GraphModule) and body is not model:
                body.meta[_IS_BODY] = True
        return model

    def plan(self, model: GraphModule) -> Plan:
        """Return the format of each op of a transformed graph, or why it stays float."""
        return plan_graph(model, self.target, self.recipe)

    def annotate(self, model: GraphModule) -> GraphModule:
        """Annotate a transformed graph. The weights of a loop's body are inputs, and stay float."""
        if _IS_BODY not in model.meta:
            annotate_graph(self.plan(model), self.target, self.qat)
            converter = Converter(
                self.target, self.recipe, self.qat, self.min_sqnr, self.distributed
            )
            attach_recorder(model, converter, self.qat)
        return model

    def validate(self, model: GraphModule) -> None:
        """Do nothing: export recipes skip this hook, so no check may rely on it."""

    def fuse(self, model: GraphModule) -> GraphModule:
        """Apply the target's fusions to a converted graph, in place, and return it."""
        if any(hasattr(child, "calculate_qparams") for child in model.children()):
            raise EdgequantError(
                "fuse takes what convert_pt2e returns; this model is not converted."
            )
        run_passes(model, get_fusions(self.target))
        return model
