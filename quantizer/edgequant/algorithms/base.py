"""The interface between the post-training pipeline and its algorithms."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import get_arguments

from ..backend.target import Target
from ..conversion.state import QuantizationState
from ..evaluation.simulator import call_node
from ..graph.layers import flatten_positions, get_channel_axis
from ..graph.nodes import is_op, source
from ..numerics.weights import QuantizedWeight
from ..planning.config import Plan
from ..planning.groups import Site
from ..statistics.tensor_statistics import Statistic, TensorStatistics

type Statistics = Mapping[Node, TensorStatistics]

# The bounds on the weight of a token or a pixel, relative to the mean. Padding must not count,
# and a few sensitive positions must not dominate.
_POSITION_WEIGHT_RANGE = (0.01, 2.0)


@dataclass
class AlgorithmRecord:
    """What one algorithm did in one trial, for the log and the report."""

    name: str
    application_count: int = 0
    skip_counts: Counter[str] = field(default_factory=Counter)

    def add_application(self) -> None:
        self.application_count += 1

    def add_skip(self, reason: str) -> None:
        self.skip_counts[reason] += 1

    @property
    def applied(self) -> bool:
        return self.application_count > 0

    @property
    def detail(self) -> str:
        parts = [f"skipped {count}: {reason}" for reason, count in self.skip_counts.items()]
        if self.applied:
            parts.insert(0, f"applied {self.application_count}")
        return "; ".join(parts) or "skipped: the graph has nothing that it applies to"


@dataclass(frozen=True)
class GraphContext:
    """A float graph that an algorithm may edit without changing its result.

    Attributes:
        module: The graph.
        target: The backend.
        plan: The format of each op.
        statistics: Those of each quantized tensor, and of each layer's input and output.
        frozen: The layers whose weight and bias must not change, each with the reason.
        rescaled: The algorithm adds the tensors whose values it changes.
    """

    module: GraphModule
    target: Target
    plan: Plan
    statistics: Statistics
    frozen: Mapping[Node, str]
    rescaled: set[Node] = field(default_factory=set)


@dataclass
class LayerContext:
    """One quantized layer, with its real input and its desired output on each sample.

    Attributes:
        state: The quantization state, which `set_weight` and `shift_bias` edit.
        node: The linear or the convolution.
        inputs: Its inputs in the quantized model, as all earlier layers now compute them.
        float_inputs: Its inputs in the float model.
        float_outputs: Its outputs in the float model.
        statistics: Those of its output.
    """

    state: QuantizationState
    node: Node
    inputs: Sequence[Tensor]
    float_inputs: Sequence[Tensor]
    float_outputs: Sequence[Tensor]
    statistics: TensorStatistics
    _outputs: list[Tensor] = field(default_factory=list)

    @property
    def weight_site(self) -> Site:
        return Site(get_arguments(self.node)["weight"], self.node)

    def compute_outputs(self, sample_count: int | None = None) -> list[Tensor]:
        """Return the outputs on the first samples, with the current weight and bias, unrounded."""
        if inputs := self.inputs[len(self._outputs) : sample_count]:
            constants = self.state.get_stored_operands(self.node)
            input_node = source(self.node)
            self._outputs += [call_node(self.node, constants | {input_node: x}) for x in inputs]
        return self._outputs[:sample_count]

    def set_weight(self, weight: QuantizedWeight) -> None:
        self.state.weights[self.state.groups[self.weight_site].id] = weight
        self._outputs = []

    def shift_bias(self, shift: Tensor) -> None:
        bias = self.state.get_bias(self.node)
        assert bias is not None
        self.state.biases[self.node.name] = bias + shift
        for output in self._outputs:
            output += shift.view(-1, *[1] * (-get_channel_axis(self.node) - 1))

    def compute_position_weights(self) -> list[Tensor]:
        """Return a column for each sample, with the weight of each token or pixel in a fit."""
        sensitivities = self.statistics.position_sensitivity[: len(self.inputs)]
        mean = torch.cat(sensitivities).mean().clamp(min=1e-30)
        weights = [(x / mean).clamp(*_POSITION_WEIGHT_RANGE)[:, None] for x in sensitivities]
        # A decoder's statistics cover only its first samples.
        if others := self.inputs[len(weights) :]:
            typical = float(torch.cat(weights).mean())
            weights += [mean.new_full((self._count_positions(x), 1), typical) for x in others]
        return weights

    def _count_positions(self, layer_input: Tensor) -> int:
        if is_op(self.node, torch.ops.aten.linear):
            return layer_input.shape[:-1].numel()
        operands = self.state.get_stored_operands(self.node) | {source(self.node): layer_input}
        return len(flatten_positions(call_node(self.node, operands), self.node))


@dataclass(frozen=True)
class Algorithm:
    """A step of the post-training pipeline. Its fields are its settings.

    A subclass overrides one or more of the three hooks. The pipeline calls the first hook of all
    algorithms, then the second, and then the third for each layer in graph order.
    """

    required_statistics: ClassVar[Statistic] = Statistic.NONE

    @property
    def name(self) -> str:
        return type(self).__name__

    def transform_graph(self, context: GraphContext, record: AlgorithmRecord) -> None:
        """Edit the float graph, before its quantization state exists."""

    def update_qparams(
        self, state: QuantizationState, statistics: Statistics, record: AlgorithmRecord
    ) -> None:
        """Edit the histograms or the qparams of the activations."""

    def update_layer(self, layer: LayerContext, record: AlgorithmRecord) -> None:
        """Edit the weight or the bias of one layer."""

    @property
    def is_layerwise(self) -> bool:
        return type(self).update_layer is not Algorithm.update_layer
