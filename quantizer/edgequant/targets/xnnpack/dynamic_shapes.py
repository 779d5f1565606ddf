"""Keeps graphs with dynamic sizes in one delegate.

The partitioner rejects slices and splits of such tensors, and reshapes with two dynamic sizes.
"""

import torch
from torch.fx import Node

from edgequant_annotators.arguments import get_arguments, get_shape, has_static_shape
from edgequant_annotators.op_categories import ELEMENTWISE_OPS, SOFTMAX_OPS

from ...graph.editor import Editor, replace_node
from ...graph.layers import CONVOLUTIONS, Layer, get_channel_axis
from ...graph.nodes import (
    are_sizes_equal,
    count_dynamic_sizes,
    get_consumers,
    get_results,
    has_same_shape,
    is_op,
    is_tensor,
    source,
)
from ...graph.pass_manager import rewrite
from ...passes.canonicalize.movement import get_slice_bounds
from ...passes.decompose.attention import broadcast_to_scores

aten = torch.ops.aten


@rewrite(aten.linear, *CONVOLUTIONS)
def split_layer_outputs(node: Node, editor: Editor) -> Node | None:
    """`layer(x).split(sizes, channel axis)` with dynamic shapes -> one layer for each part."""
    layer = Layer.from_node(node)
    if layer is None or layer.groups > 1 or has_static_shape(node) or not get_consumers(node):
        return None
    axis = get_channel_axis(node) % len(get_shape(node))
    channels_by_part: dict[Node, slice] = {}
    for consumer in get_consumers(node):
        if not (parts := _find_channel_ranges(consumer, axis)):
            return None
        channels_by_part |= parts
    computed_count = sum(part.stop - part.start for part in channels_by_part.values())
    if computed_count > len(layer.weight):  # overlapping slices would repeat work
        return None
    for part, channels in channels_by_part.items():
        replace_node(part, layer.select_outputs(channels).create_node(editor))
    return node


def _find_channel_ranges(node: Node, axis: int) -> dict[Node, slice]:
    """Return the range along `axis` of each result of a slice or split, and else nothing."""
    if is_op(node, aten.slice_copy) and (bounds := get_slice_bounds(node)):
        sliced_axis, start, end = bounds
        return {node: slice(start, end)} if sliced_axis == axis and start < end else {}
    if not is_op(node, aten.split_with_sizes) or len(node.all_input_nodes) > 1:
        return {}
    arguments = get_arguments(node)
    sizes = arguments["split_sizes"]
    if arguments["dim"] % len(get_shape(source(node))) != axis or 0 in sizes:
        return {}
    ranges = [slice(sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]
    return {
        part: ranges[index] for part in get_results(node) if isinstance(index := part.args[1], int)
    }


@rewrite(*ELEMENTWISE_OPS, *SOFTMAX_OPS)
def sink_score_reshape(node: Node, editor: Editor) -> Node | None:
    """`f(reshape(bmm(...)), y)` -> `reshape(f(bmm(...), y))`, if the reshape has dynamic sizes.

    Repeated along hand-written attention, the reshape meets its inverse before the second `bmm`.
    """
    arguments = get_arguments(node)
    reshape = next((x for x in node.all_input_nodes if _unflattens_scores(x, node)), None)
    if reshape is None:
        return None
    changes: dict[str, Node | int] = {}
    if is_op(node, *SOFTMAX_OPS):
        if arguments["dim"] not in (-1, len(get_shape(node)) - 1):
            return None
        changes["dim"] = -1
    scores = source(reshape)
    for name, operand in arguments.items():
        if operand is reshape:
            changes[name] = scores
        elif is_tensor(operand) and get_shape(operand):
            changes[name] = broadcast_to_scores(operand, scores, get_shape(node), editor)
    return editor.reshape(editor.copy_node(node, **changes), get_shape(node))


def _unflattens_scores(reshape: Node, consumer: Node) -> bool:
    if not is_op(reshape, aten.reshape) or not has_same_shape(reshape, consumer):
        return False
    shape, flat_shape = get_shape(reshape), get_shape(source(reshape))
    if len(flat_shape) != 3 or len(shape) <= 3 or count_dynamic_sizes(shape[-2:]) == 0:
        return False
    return count_dynamic_sizes(shape) > 1 and are_sizes_equal(shape[-2:], flat_shape[-2:])


RULES = (split_layer_outputs, sink_score_reshape)
