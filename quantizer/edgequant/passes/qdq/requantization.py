"""Removes redundant quantize and dequantize nodes, and moves others to where they save time."""

import torch
from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import get_arguments, get_shape
from edgequant_annotators.op_categories import ADDITIVE_OPS

from ...backend.limits import get_rescale_constraints
from ...backend.target import Target
from ...graph import qdq
from ...graph.editor import Editor, replace_node
from ...graph.layers import LAYERS
from ...graph.nodes import (
    NODE_CONFIG,
    get_clamp_bounds,
    get_constant,
    get_consumers,
    get_dtype,
    get_producer,
    get_sole_user,
    is_op,
    source,
)
from ...graph.pass_manager import rewrite
from ...graph.qdq import Grid

aten = torch.ops.aten

# An op's input scale may change by less than this factor without a check of the backend's limits.
MAX_INPUT_SCALE_CHANGE = 2.0


@rewrite(qdq.QUANTIZE)
def drop_redundant_requantization(node: Node, editor: Editor) -> Node | None:
    """`quantize(dequantize(q))` with equal qparams -> `q`."""
    dequantize = source(node)
    if not (is_op(node, qdq.QUANTIZE) and is_op(dequantize, qdq.DEQUANTIZE)):
        return None
    return source(dequantize) if Grid.of(dequantize) == Grid.of(node) else None


def merge_qdq_pairs(
    target: Target, node: Node, editor: Editor, have_same_values: bool = False
) -> Node | None:
    """Of two consecutive Q/DQ pairs, keep only the one whose range lies inside the other's.

    Args:
        target: The backend, which must accept the changed qparams.
        node: The second quantize node.
        editor: An editor at `node`.
        have_same_values: Whether both pairs were calibrated on the same values, so that either
            may be kept.
    """
    dequantize = source(node)
    if not (is_op(node, qdq.QUANTIZE) and is_op(dequantize, qdq.DEQUANTIZE)):
        return None
    quantize, first, second = source(dequantize), Grid.of(dequantize), Grid.of(node)
    if not is_op(quantize, qdq.QUANTIZE) or Grid.of(quantize) != first:
        return None
    if first.dtype != second.dtype:
        return None
    is_unshared = get_sole_user(quantize) and get_sole_user(dequantize)
    may_keep_second = have_same_values or _is_range_inside(second, first)
    if is_unshared and may_keep_second and _can_change_output(quantize, second, target):
        return editor(qdq.QUANTIZE, source(quantize), *second.args)
    may_keep_first = have_same_values or _is_range_inside(first, second)
    if not may_keep_first or not all(is_op(user, qdq.DEQUANTIZE) for user in node.users):
        return None
    consumers = [consumer for user in node.users for consumer in user.users]
    if not all(_can_change_input(x, second.scale / first.scale, target) for x in consumers):
        return None
    for user in list(node.users):
        replace_node(user, qdq.insert_dequantize(Editor(user), quantize, first, get_dtype(user)))
    return node


def _is_range_inside(inner: Grid, outer: Grid) -> bool:
    tolerance = max(inner.scale, outer.scale)
    (inner_min, inner_max), (outer_min, outer_max) = inner.float_range, outer.float_range
    return outer_min - tolerance <= inner_min and inner_max <= outer_max + tolerance


def _can_change_output(quantize: Node, grid: Grid, target: Target) -> bool:
    """Return whether the op before a quantize node may get `grid` as its output qparams."""
    op = get_producer(source(quantize))
    if get_clamp_bounds(op) and not is_op(source(op), qdq.DEQUANTIZE):  # a fused activation
        if target.capabilities.clamps_by_range:
            return False
        op = source(op)
    annotator = target.get_annotator(op)
    dequantizes = [x for x in op.all_input_nodes if is_op(x, *qdq.ANY_DEQUANTIZE)]
    if annotator is None or not dequantizes or is_op(dequantizes[0], qdq.DYNAMIC_DEQUANTIZE):
        return True
    if annotator.keeps_scale or annotator.has_fixed_qparams:
        return False
    scales = {
        name: float(qdq.get_scales(value).max())
        for name, value in get_arguments(op).items()
        if is_op(value, *qdq.ANY_DEQUANTIZE)
    }
    return all(
        constraint.is_satisfied(scales, grid.scale)
        for constraint in get_rescale_constraints(op, target.limits)
        if scales.keys() >= set(constraint.operands)
    )


def _can_change_input(consumer: Node, scale_ratio: float, target: Target) -> bool:
    """Return whether the input scale of `consumer` may be divided by `scale_ratio`."""
    annotator = target.get_annotator(consumer)
    if annotator is None:
        return True
    if annotator.has_fixed_qparams:
        return False
    is_small_change = 1 / MAX_INPUT_SCALE_CHANGE < scale_ratio < MAX_INPUT_SCALE_CHANGE
    if is_op(consumer, *LAYERS):  # an integer bias is tied to the input scale
        return is_small_change and not target.limits.integer_bias
    return is_small_change and is_op(consumer, *ADDITIVE_OPS, aten.mul)


def quantize_layout_op(target: Target, node: Node, editor: Editor) -> Node | None:
    """Run a float view or permute on integers if it has a Q or DQ node on exactly one side.

    It then moves a quarter of the bytes. This applies to the graphs of other quantizers; our
    planner has already decided on each op that it saw.
    """
    operand, user = source(node), get_sole_user(node)
    if NODE_CONFIG in node.meta or not target.get_annotator(node):
        return None
    if get_constant(operand) is not None or qdq.is_quantized_constant(operand):
        return None
    follows_dequantize, precedes_quantize = (
        is_op(operand, qdq.DEQUANTIZE),
        is_op(user, qdq.QUANTIZE),
    )
    if follows_dequantize == precedes_quantize:
        return None
    node.meta["custom"] = node.meta.get("custom", {}) | dict(target.marks)
    if user and precedes_quantize:
        node.replace_input_with(operand, qdq.insert_qdq_pair(editor, operand, Grid.of(user)))
    else:
        qdq.quantize_output(node, Grid.of(operand))
    return node


def duplicate_dequantize_nodes(module: GraphModule) -> None:
    """Give each integer op its own dequantize node, which the partitioner merges into that op.

    Float ops share one, unless the tensor is 4-d: then each of them may need another layout.
    """
    for node in list(module.graph.nodes):
        if not is_op(node, *qdq.ANY_DEQUANTIZE) or is_op(node, qdq.DYNAMIC_DEQUANTIZE):
            continue
        for user in get_consumers(node):
            config = user.meta.get(NODE_CONFIG)
            is_float_op = config is not None and config.annotator is None
            if is_float_op and len(get_shape(node)) != 4:
                continue
            is_dynamic_quantize = is_op(user, qdq.quantized.choose_qparams, qdq.DYNAMIC_QUANTIZE)
            if len(node.users) > 1 and not is_dynamic_quantize:
                user.replace_input_with(node, Editor(user).copy_node(node))
