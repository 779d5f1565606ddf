"""The result of quantizing with one recipe."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch.fx import GraphModule, Node

from edgequant_annotators.roles import Interval

from ..algorithms.base import AlgorithmRecord
from ..config.recipe import Recipe
from ..conversion.state import QuantizationState
from ..evaluation.evaluator import Evaluation
from ..graph.provenance import get_module_path, get_provenance
from ..planning.config import Plan
from ..statistics.noise_model import NoiseModel


@dataclass(frozen=True)
class NodeErrorStatistics:
    """What the data showed about one op.

    Attributes:
        sqnr: Of its result against the float model's, with all the error before it.
        error_share: The predicted fraction of the outputs' noise that it causes.
        observed_range: The values that its quantized result took.
        quantized_range: The values that its qparams represent.
    """

    sqnr: float | None = None
    error_share: float = 0.0
    observed_range: Interval | None = None
    quantized_range: Interval | None = None


@dataclass(frozen=True)
class TrialResult:
    """A quantized model and its measurements.

    Attributes:
        module: The converted and fused graph.
        recipe: The recipe that it followed.
        state: The quantization state of the float graph, whose nodes key `node_statistics`.
        evaluation: The SQNR of each output on the validation samples.
        node_statistics: What the data showed about each op.
        algorithms: What each algorithm did.
    """

    module: GraphModule
    recipe: Recipe
    state: QuantizationState
    evaluation: Evaluation
    node_statistics: Mapping[Node, NodeErrorStatistics]
    algorithms: Sequence[AlgorithmRecord]

    @property
    def plan(self) -> Plan:
        return self.state.plan

    def describe_error_sources(self) -> str:
        """Return a sentence that names the layers with the largest share of the error."""
        shares: dict[str, float] = defaultdict(float)
        for node, statistics in self.node_statistics.items():
            shares[get_module_path(node) or get_provenance(node).name] += statistics.error_share
        largest = sorted(shares.items(), key=lambda item: -item[1])[:3]
        names = [f"'{name}' ({share:.0%})" for name, share in largest if share]
        return f"Most of the error comes from {', '.join(names)}." if names else ""


def summarize_nodes(
    state: QuantizationState, noise_model: NoiseModel, sqnr: Mapping[Node, float]
) -> dict[Node, NodeErrorStatistics]:
    """Return the statistics of each op, given the measured `sqnr` of its result."""
    plan, quantizers = state.plan, noise_model.list_quantizers(state.plan)
    total_noise = sum(quantizer.noise for quantizer in quantizers)
    shares = dict.fromkeys(plan, 0.0)
    for quantizer in quantizers:
        layers = [
            op for op in quantizer.ops if (annotator := plan[op].annotator) and annotator.has_weight
        ]
        for op in layers or quantizer.ops:
            shares[op] += quantizer.noise / total_noise / len(layers or quantizer.ops)
    statistics = {}
    for node in plan:
        ranges: tuple[Interval, ...] = ()
        if group := state.get_output_group(node):
            histogram = state.histograms[group.id]
            ranges = ((histogram.low, histogram.high), state.get_qparams(group).float_range)
        statistics[node] = NodeErrorStatistics(sqnr.get(node), shares[node], *ranges)
    return statistics
