"""The one value that holds everything that was decided about a model's quantization."""

from dataclasses import dataclass, field

from torch import Tensor
from torch.fx import GraphModule, Node

from edgequant_annotators import Activation, Bias, Weight

from ..backend.target import Target
from ..graph.nodes import get_constant, get_dtype
from ..numerics.qparams import Grid, fake_quantize_dynamic
from ..numerics.weights import QuantizedWeight, quantize_weight
from ..planning.config import Plan, get_fused_activation
from ..planning.groups import Groups, SharedQParamsGroup, Site, assign_groups
from ..statistics.histogram import Histogram
from ..statistics.range_estimation import estimate_qparams


@dataclass
class QuantizationState:
    """The plan, the qparams and the quantized weights of a float graph, which it never edits.

    The PT2E adapter fills `histograms` from observers, and the post-training pipeline from its
    statistics. Algorithms edit the rest. Whatever they leave unset is derived on first use.

    Attributes:
        module: The rewritten float graph.
        target: The backend.
        plan: The format of each op.
        groups: The shared-qparams group of each annotation site.
        histograms: The observed values of each static activation group, by group id.
        qparams: The qparams of each static activation group, by group id.
        weights: The quantized weight of each weight group, by group id.
        biases: Corrected float biases, by the name of the layer's node.
    """

    module: GraphModule
    target: Target
    plan: Plan
    groups: Groups = field(init=False)
    histograms: dict[str, Histogram] = field(default_factory=dict)
    qparams: dict[str, Grid] = field(default_factory=dict)
    weights: dict[str, QuantizedWeight] = field(default_factory=dict)
    biases: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.groups = assign_groups(self.plan, self.target)

    def get_qparams(self, group: SharedQParamsGroup) -> Grid:
        """Return the qparams of a static activation, by default for the least squared error."""
        if group.id not in self.qparams:
            self.qparams[group.id] = estimate_qparams(self.histograms[group.id], group)
        return self.qparams[group.id]

    def get_weight(self, site: Site) -> QuantizedWeight:
        """Return the quantized weight at `site`, by default rounded to the nearest codes."""
        group = self.groups[site]
        if group.id not in self.weights:
            value = get_constant(site.tensor)
            assert value is not None
            self.weights[group.id] = quantize_weight(value, group.scheme, group.axis)
        return self.weights[group.id]

    def get_bias(self, layer: Node) -> Tensor | None:
        """Return the float bias of a quantized layer, with its correction."""
        if layer.name in self.biases:
            return self.biases[layer.name]
        site = self.find_site(layer, Bias)
        return None if site is None else get_constant(site.tensor)

    def get_stored_operands(self, node: Node) -> dict[Node, Tensor]:
        """Return the dequantized weight and the corrected bias of an op, by their float nodes."""
        operands = {}
        if site := self.find_site(node, Weight):
            operands[site.tensor] = self.get_weight(site).dequantize().to(get_dtype(site.tensor))
        if (site := self.find_site(node, Bias)) and (bias := self.get_bias(node)) is not None:
            operands[site.tensor] = bias
        return operands

    def find_site(self, node: Node, role_type: type[Activation | Weight | Bias]) -> Site | None:
        """Return the site of the first operand of a quantized op with that role, if any."""
        annotator = self.plan[node].annotator
        bindings = annotator.bind_roles(node) if annotator else ()
        sites = (
            Site(operand, node) for _, role, operand in bindings if isinstance(role, role_type)
        )
        return next(sites, None)

    def get_output_group(self, node: Node) -> SharedQParamsGroup | None:
        """Return the group of an op's result, after its fused activation."""
        return self.groups.get(Site(get_fused_activation(node, self.plan) or node))

    def get_input_group(self, site: Site) -> SharedQParamsGroup | None:
        """Return the group of an operand, unless its producer has already applied that group."""
        group = self.groups.get(site)
        return None if group is self.groups.get(Site(site.tensor)) else group

    def fake_quantize(self, group: SharedQParamsGroup, value: Tensor) -> Tensor:
        """Quantize and dequantize an activation as the runtime does."""
        if group.scheme.dynamic:
            return fake_quantize_dynamic(value, group.dynamic_axes)
        return self.get_qparams(group).fake_quantize(value)
