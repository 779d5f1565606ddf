"""Writes a quantization state into a graph, as quantize and dequantize nodes."""

import torch
from torch import nn
from torch.fx import GraphModule, Node

from edgequant_annotators import Activation, Bias, Weight

from ..backend.target import Target
from ..graph import qdq
from ..graph.editor import Editor
from ..graph.nodes import (
    NODE_CONFIG,
    get_clamp_bounds,
    get_results,
    get_sole_user,
    is_op,
    source,
)
from ..graph.pass_manager import run_passes
from ..numerics.qparams import Grid
from ..numerics.weights import QuantizedWeight, quantize_weight
from ..planning.config import NodeConfig
from ..planning.groups import SharedQParamsGroup, Site
from .casts import insert_half_precision_casts
from .constraint_solver import solve_constraints
from .state import QuantizationState
from .weight_nodes import convert_embedding, insert_weight

aten = torch.ops.aten


def insert_qdq(module: GraphModule, state: QuantizationState) -> None:
    """Quantize a float graph in place, and apply the target's workarounds.

    Args:
        module: `state.module` itself, or a copy of it.
        state: The plan, the qparams and the weights. Its scales are first adjusted to the
            target's limits.
    """
    _Inserter(module, state).run()
    run_passes(module, (insert_half_precision_casts, *state.target.workarounds))
    _stop_gradients(module)


def record_config(node: Node, config: NodeConfig, target: Target) -> None:
    """Leave an op's configuration, and the marks that the partitioner expects, in its metadata."""
    node.meta[NODE_CONFIG] = config
    if config.annotator and target.marks:
        for member in (node, *get_results(node)):
            member.meta["custom"] = member.meta.get("custom", {}) | dict(target.marks)


class _Inserter:
    def __init__(self, module: GraphModule, state: QuantizationState) -> None:
        self.state, self.solution = state, solve_constraints(state)
        self.copies = dict(zip(state.module.graph.nodes, module.graph.nodes, strict=True))
        # The dequantized form of a tensor: as its op writes it, and in each group that reads it.
        self.results: dict[Node, Node] = {}
        self.operands: dict[tuple[Node, str], Node] = {}

    def run(self) -> None:
        state = self.state
        # Editing `state.module` itself changes its operands, so read them all first.
        weights = {site: self._get_stored_operand(site) for site in self._list_stored_sites()}
        activations = [(s, g) for s, g in state.groups.items() if g.kind == "activation"]
        for node, config in state.plan.items():
            record_config(self.copies[node], config, state.target)
        for site, group in activations:
            if site.consumer is None:
                self._quantize_result(site.tensor, group)
            else:
                self._quantize_operand(site, group)
        for site, value in weights.items():
            self._replace_stored_operand(site, value)
        for node, config in state.plan.items():
            if config.is_fused:
                _separate_unsupported_clamp(self.copies[node], state.target)
            elif config.annotator and config.annotator.has_weight and is_op(node, aten.embedding):
                convert_embedding(self.copies[node])

    def _list_stored_sites(self) -> list[Site]:
        """Return the sites of quantized weights and biases, and of corrected float biases."""
        state = self.state
        sites = [site for site, group in state.groups.items() if group.kind != "activation"]
        corrected = (state.find_site(x, Bias) for x in state.plan if x.name in state.biases)
        return [*sites, *(site for site in corrected if site and site not in state.groups)]

    def _get_stored_operand(self, site: Site) -> QuantizedWeight | torch.Tensor:
        state, group = self.state, self.state.groups.get(site)
        if group and group.kind == "weight":
            weight = state.get_weight(site)
            scales = self.solution.weight_scales.get(group.id, weight.scales)
            if torch.equal(scales, weight.scales):
                return weight
            return quantize_weight(weight.dequantize(), weight.scheme, weight.axis, scales)
        bias = state.get_bias(site.op)
        assert bias is not None
        if group is None:
            return bias
        input_site, weight_site = (
            state.find_site(site.op, Activation),
            state.find_site(site.op, Weight),
        )
        assert input_site is not None
        assert weight_site is not None
        input_scale = self.solution.qparams[state.groups[input_site].id].scale
        scales = self.solution.weight_scales[state.groups[weight_site].id] * input_scale
        return quantize_weight(bias, group.scheme, 0 if len(scales) > 1 else None, scales)

    def _replace_stored_operand(self, site: Site, value: QuantizedWeight | torch.Tensor) -> None:
        original, consumer = self.copies[site.tensor], self.copies[site.op]
        editor = Editor(consumer)
        if isinstance(value, QuantizedWeight):
            consumer.replace_input_with(original, insert_weight(editor, value, original))
        else:
            consumer.replace_input_with(original, editor.constant(value, original))

    def _quantize_result(self, tensor: Node, group: SharedQParamsGroup) -> None:
        node = self.copies[tensor]
        users = list(node.users)
        editor = Editor(node.next, like=node)
        self.results[tensor] = qdq.insert_qdq_pair(editor, node, self.solution.qparams[group.id])
        self.operands[tensor, group.id] = self.results[tensor]
        for user in users:
            user.replace_input_with(node, self.results[tensor])

    def _quantize_operand(self, site: Site, group: SharedQParamsGroup) -> None:
        tensor, consumer = self.copies[site.tensor], self.copies[site.op]
        current = self.results.get(site.tensor) or tensor
        key = (site.tensor, group.id)
        if key not in self.operands:
            is_computed = tensor.op == "call_function"
            editor = Editor(current.next, like=tensor) if is_computed else Editor(consumer)
            if group.scheme.dynamic:
                self.operands[key] = qdq.insert_dynamic_qdq(editor, current, group.scheme)
            else:
                qparams = self.solution.qparams[group.id]
                self.operands[key] = qdq.insert_qdq_pair(editor, current, qparams)
        operand = self.operands[key]
        if site in self.solution.requantized:
            operand = qdq.insert_qdq_pair(
                Editor(consumer), operand, self.solution.requantized[site]
            )
        consumer.replace_input_with(current, operand)


def _separate_unsupported_clamp(clamp: Node, target: Target) -> None:
    """Quantize the input of a clamp that the backend cannot fuse, with its output's qparams."""
    producer, quantize, bounds = source(clamp), get_sole_user(clamp), get_clamp_bounds(clamp)
    assert quantize is not None
    assert bounds is not None
    qparams = Grid.of(quantize)
    fusable_ops = producer.meta[NODE_CONFIG].annotator.fuses
    is_fusable = not fusable_ops.isdisjoint(clamp.meta[NODE_CONFIG].annotator.names)
    if target.capabilities.clamps_by_range:
        bound_codes = qparams.codes(torch.tensor(bounds)).tolist()
        is_fusable = is_fusable and bounds[0] == 0 and bound_codes == [qparams.low, qparams.high]
    if not is_fusable:
        clamp.replace_input_with(producer, qdq.insert_qdq_pair(Editor(clamp), producer, qparams))


def _stop_gradients(module: GraphModule) -> None:
    """A buffer that is written with a gradient cannot be lowered. The user's parameters stay."""
    for submodule in module.modules():
        for name, value in submodule.named_parameters(recurse=False, remove_duplicate=False):
            setattr(submodule, name, nn.Parameter(value.detach(), requires_grad=False))
