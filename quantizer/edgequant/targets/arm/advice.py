"""The precision policy on Arm: where a graph's structure calls for int16, or for float."""

from collections.abc import Iterable, Iterator

import torch
from torch.fx import Graph, Node

from edgequant_annotators.op_categories import ADDITIVE_OPS, LAYOUT_OPS, SMOOTH_ACTIVATION_OPS

from ...backend.target import Advice
from ...config.recipe import FLOAT
from ...graph.layers import CONVOLUTIONS, is_depthwise
from ...graph.masks import find_masked_tensors
from ...graph.nodes import (
    get_constant,
    get_consumers,
    is_float,
    is_getitem,
    is_op,
    iterate_ops,
    source,
)
from ...graph.provenance import get_provenance
from ...graph.traversal import find_reachable
from ...planning.logits import find_saturable_scores, is_max_subtraction
from ...planning.regions import find_regions

aten = torch.ops.aten

INT16_FORMAT = "a16w8"
# Per-feature constants whose maximum is this many times their median normalize raw features.
MIN_FEATURE_SCALE_RATIO = 16

_POLE_OPS = (aten.rsqrt, aten.reciprocal, aten.log)
_MOVEMENT_OPS = (*LAYOUT_OPS, aten.slice_copy, aten.cat, aten.expand, aten.where)
# Ops through which a rounding error passes without a layer to average it out.
_PROPAGATING_OPS = (
    *ADDITIVE_OPS,
    *_MOVEMENT_OPS,
    *(aten.mul, aten.sum, aten.neg, aten.abs, aten.pow, aten.hardtanh, aten.split_with_sizes),
)
_RECURRENT_OP_NAMES = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})


def advise_formats(graph: Graph, has_int16: bool) -> dict[Node, Advice]:
    """Return the advice for each op that should not get the default format.

    Args:
        graph: The float graph, after the rewrites.
        has_int16: Whether the target has int16 activations.
    """
    advice_by_node: dict[Node, Advice] = {}

    def set_advice(nodes: Iterable[Node], advice: Advice) -> None:
        """Later advice replaces earlier advice."""
        advice_by_node.update(dict.fromkeys(nodes, advice))

    masked_tensors = find_masked_tensors(graph)
    masked_scores = find_saturable_scores(masked_tensors) if has_int16 else set()
    if has_int16:
        reason = "next to a smooth activation, depthwise channel ranges differ too much for int8"
        set_advice(_find_smooth_depthwise_ops(graph), Advice(INT16_FORMAT, reason, cautious=True))
        reason = "rounding errors accumulate in a recurrent state"
        set_advice(_find_recurrent_ops(graph), Advice(INT16_FORMAT, reason, cautious=True))
        reason = "exp amplifies the error of a softmax score"
        set_advice(_find_softmax_ops(graph), Advice(INT16_FORMAT, reason, cautious=True))
        reason = "int8 is too coarse before and after a root, reciprocal or logarithm"
        set_advice(_find_ops_near_poles(graph), Advice(INT16_FORMAT, reason, firm=True))
        reason = "masked scores need a range below the unmasked ones"
        before_exp = (node for node in masked_scores if not is_op(node, aten.exp))
        set_advice(before_exp, Advice(INT16_FORMAT, reason, firm=True))
    else:
        reason = "int8 is too coarse near a pole, and this profile has no int16"
        set_advice(_find_ops_near_poles(graph), Advice(FLOAT, reason))
    reason = "it computes a mask, which amplifies any rounding error"
    mask_ops = _find_mask_operands(graph, masked_tensors - masked_scores)
    set_advice(mask_ops, Advice(FLOAT, reason, firm=True))
    reason = "it normalizes raw input features whose ranges differ widely"
    set_advice(_find_input_normalization(graph), Advice(FLOAT, reason, firm=True))
    return advice_by_node


def _propagates_error(node: Node) -> bool:
    return is_op(node, *_PROPAGATING_OPS) or is_getitem(node)


def _find_propagating_ancestors(nodes: Iterable[Node]) -> set[Node]:
    return find_reachable(nodes, lambda node: filter(_propagates_error, node.all_input_nodes))


def _find_recurrent_ops(graph: Graph) -> Iterator[Node]:
    return (node for node in iterate_ops(graph) if get_provenance(node).op in _RECURRENT_OP_NAMES)


def _find_ops_near_poles(graph: Graph) -> set[Node]:
    """Return a norm's statistics, the residual stream behind them, and the ops that apply them."""
    poles = [node for node in iterate_ops(graph) if is_op(node, *_POLE_OPS)]
    ancestors = _find_propagating_ancestors(poles)
    # A softmax's sum reads int8 and writes int16 by itself.
    softmax_sums = {n for n in ancestors if is_op(n, aten.sum) and is_op(source(n), aten.exp)}
    factors = set(poles)
    for node in iterate_ops(graph):
        operands = [x for x in node.all_input_nodes if get_constant(x) is None]
        if operands and is_op(node, aten.mul, *_MOVEMENT_OPS) and factors.issuperset(operands):
            factors.add(node)
    consumers = {x for node in factors for x in get_consumers(node) if _propagates_error(x)}
    return (ancestors - softmax_sums) | factors | consumers


def _find_softmax_ops(graph: Graph) -> Iterator[Node]:
    """Yield the ops before each softmax's `exp`, and those after it unless it is attention."""
    for subtraction in filter(is_max_subtraction, iterate_ops(graph)):
        yield from _find_propagating_ancestors([subtraction])
        yield subtraction.all_input_nodes[1]
        for exponential in get_consumers(subtraction):
            consumers = get_consumers(exponential)
            indirect_consumers = [x for consumer in consumers for x in get_consumers(consumer)]
            if not any(is_op(x, aten.bmm) for x in (*consumers, *indirect_consumers)):
                yield from (exponential, *consumers)


def _find_smooth_depthwise_ops(graph: Graph) -> Iterator[Node]:
    """Yield each region that has a smooth activation and borders on a depthwise convolution."""
    for members, layers in find_regions(graph):
        has_depthwise = any(is_op(x, *CONVOLUTIONS) and is_depthwise(x) for x in layers)
        if has_depthwise and any(map(_is_smooth_activation, members)):
            yield from (*members, *layers)


def _is_smooth_activation(node: Node) -> bool:
    return is_op(node, *SMOOTH_ACTIVATION_OPS) or get_provenance(node).op in ("silu", "hardswish")


def _find_mask_operands(graph: Graph, masked_tensors: set[Node]) -> set[Node]:
    """Return the arithmetic whose only use is a multiplication by a mask value."""
    nodes = {node for node in masked_tensors if is_op(node, aten.mul)}
    for node in reversed(list(iterate_ops(graph))):
        consumers = get_consumers(node)
        if is_float(node) and _propagates_error(node) and consumers and nodes.issuperset(consumers):
            nodes.add(node)
    return nodes - masked_tensors


def _find_input_normalization(graph: Graph) -> Iterator[Node]:
    """Yield arithmetic on a model input by constants that differ widely between features."""
    for placeholder in graph.find_nodes(op="placeholder"):
        chain = find_reachable([placeholder], lambda x: filter(_has_feature_constant, x.users))
        chain.remove(placeholder)
        constants = (get_constant(node.args[1]) for node in chain)
        magnitudes = [value.abs().float() for value in constants if value is not None]
        if any(x.max() > MIN_FEATURE_SCALE_RATIO * x.median() > 0 for x in magnitudes):
            yield from chain


def _has_feature_constant(node: Node) -> bool:
    """Return whether `node` adds or multiplies a constant that varies along exactly one axis."""
    if not is_op(node, *ADDITIVE_OPS, aten.mul):
        return False
    value = get_constant(node.args[1])
    return value is not None and value.squeeze().dim() == 1
