"""Computes only the values that are read, such as the class token's row in the last block."""

import math

import torch
from torch.fx import Node

from edgequant_annotators.arguments import Argument, get_arguments, get_shape
from edgequant_annotators.op_categories import ELEMENTWISE_OPS, LAYOUT_OPS, NORM_OPS

from ...graph.editor import Editor, MatchFailure, replace_node
from ...graph.layers import Layer
from ...graph.nodes import (
    accesses_mutated_tensor,
    get_constant,
    get_consumers,
    get_sole_user,
    is_op,
    is_same_size,
    is_tensor,
    source,
)
from ...graph.pass_manager import rewrite
from ..canonicalize.movement import get_permutation, get_slice_bounds

aten = torch.ops.aten


@rewrite(aten.slice_copy)
def hoist_slice(node: Node, editor: Editor) -> Node | None:
    """`f(x)[slice]` -> `f(x[slice])`, if every consumer of `f(x)` takes that slice."""
    producer, bounds = source(node), get_slice_bounds(node)
    if bounds is None or accesses_mutated_tensor(producer):
        return None
    slices = get_consumers(producer)
    if not all(is_op(x, aten.slice_copy) and get_slice_bounds(x) == bounds for x in slices):
        return None
    if min(slices) is not node:
        return min(slices)
    for duplicate in slices:
        if duplicate is not node:
            replace_node(duplicate, node)
    axis, start, end = bounds
    if is_op(producer, aten.reshape) and _follows_costly_op(producer):
        sliced = editor.narrow(source(producer), _find_input_axis(producer, axis), start, end)
        return editor.reshape(sliced, get_shape(node))
    operands = {
        name: _slice_operand(get_arguments(producer)[name], operand_axis, start, end, editor)
        for name, operand_axis in _map_axis_to_operands(producer, axis).items()
    }
    if operands:
        return editor.copy_node(producer, **operands)
    return node if len(slices) > 1 else None


def _map_axis_to_operands(node: Node, axis: int) -> dict[str, int]:
    """Return the operands to slice, each with its axis counted from the end, for an output axis.

    The result is empty if the op mixes values along that axis, or if slicing saves nothing.
    """
    arguments, rank = get_arguments(node), len(get_shape(node))
    negative_axis = axis - rank
    if is_op(node, *ELEMENTWISE_OPS):
        return {name: negative_axis for name, value in arguments.items() if is_tensor(value)}
    if is_op(node, aten.scaled_dot_product_attention):
        is_query_axis = negative_axis == -2 and not arguments["is_causal"]
        return {"query": -2, "attn_mask": -2} if is_query_axis else {}
    if is_op(node, aten.permute_copy) and _follows_costly_op(node):
        return {"input": get_permutation(node)[axis] - rank}
    if is_op(node, aten.linear) and len(get_shape(arguments["weight"])) == 2:
        return {"input": negative_axis, "bias": negative_axis} if negative_axis != -1 else {}
    if is_op(node, *NORM_OPS) and -negative_axis > len(arguments["normalized_shape"]):
        return {"input": negative_axis}
    if is_op(node, aten.mean) and arguments.get("keepdim") and arguments["dim"]:
        is_reduced = axis in [reduced_axis % rank for reduced_axis in arguments["dim"]]
        return {} if is_reduced else {"input": negative_axis}
    return {}


def _slice_operand(operand: Argument, axis: int, start: int, end: int, editor: Editor) -> Argument:
    """Slice an operand along a negative axis, unless it is broadcast along that axis."""
    if not is_tensor(operand) or len(get_shape(operand)) < -axis:
        return operand
    is_broadcast = is_same_size(get_shape(operand)[axis], 1) and start < end
    return operand if is_broadcast else editor.narrow(operand, axis, start, end)


def _follows_costly_op(node: Node) -> bool:
    """Return whether a chain of layout ops is the only consumer of a layer or an attention."""
    while is_op(node, *LAYOUT_OPS) and get_sole_user(source(node)):
        node = source(node)
    return is_op(node, aten.scaled_dot_product_attention) or Layer.from_node(node) is not None


def _find_input_axis(reshape: Node, axis: int) -> int:
    """Return the input axis that a reshape maps unchanged to the output's `axis`."""
    input_shape, output_shape = get_shape(source(reshape)), get_shape(reshape)
    outer_size = math.prod(output_shape[:axis])
    for index, size in enumerate(input_shape):
        has_same_position = is_same_size(math.prod(input_shape[:index]), outer_size)
        if has_same_position and is_same_size(size, output_shape[axis]):
            return index - len(input_shape)
    raise MatchFailure("the reshape splits or merges the sliced axis")


@rewrite(aten.scaled_dot_product_attention)
def simplify_attention_mask(node: Node, editor: Editor) -> Node | None:
    """Let a mask broadcast instead of expanding it, and drop a constant one that masks nothing."""
    mask = get_arguments(node)["attn_mask"]
    if is_op(mask, aten.expand) and len(get_shape(source(mask))) == len(get_shape(mask)):
        return editor.copy_node(node, attn_mask=source(mask))
    value = get_constant(mask)
    if value is None:
        return None
    has_no_effect = value.all() if value.dtype == torch.bool else not value.any()
    return editor.copy_node(node, attn_mask=None) if has_no_effect else None


RULES = (hoist_slice, simplify_attention_mask)
