"""Splits the packed query-key-value projection of an attention layer."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from edgequant_annotators.arguments import get_arguments, get_shape
from edgequant_annotators.op_categories import LAYOUT_OPS

from ...graph.editor import Editor, MatchFailure
from ...graph.layers import Layer
from ...graph.nodes import (
    Size,
    count_dynamic_sizes,
    is_getitem,
    is_op,
    is_same_size,
    source,
)
from ...graph.pass_manager import rewrite

aten = torch.ops.aten

_PROBE_SIZES = (5, 7, 11, 13, 17, 19, 23)


@rewrite(aten.scaled_dot_product_attention)
def unpack_projections(node: Node, editor: Editor) -> Node | None:
    """`attention(*split(permute(reshape(linear(x)))))` -> one linear for each of Q, K and V.

    Each projection then has its own output range, and the query's can absorb the attention scale.
    """
    arguments = get_arguments(node)
    paths = {name: _trace_data_movement(arguments[name]) for name in ("query", "key", "value")}
    producers = {path[0] for path in paths.values()}
    layer = Layer.from_node(producers.pop())
    if producers or layer is None or not is_op(layer.node, aten.linear):
        return None
    path_nodes = {step for path in paths.values() for step in path}
    users = {user for step in path_nodes for user in step.users if not is_op(user, aten.sym_size)}
    if len(get_shape(node)) != 4 or not users <= {*path_nodes, node}:
        return None
    projections = {name: _create_projection(layer, path, editor) for name, path in paths.items()}
    return editor.copy_node(node, **projections)


def _trace_data_movement(x: Node) -> list[Node]:
    """Return the nodes from the op that computes the values of `x` to `x` itself."""
    if is_op(x, *LAYOUT_OPS, aten.slice_copy, aten.split_with_sizes) or is_getitem(x):
        return [*_trace_data_movement(source(x)), x]
    return [x]


def _create_projection(layer: Layer, path: list[Node], editor: Editor) -> Node:
    """Compute the end of `path` as [batch, head, position, channel] from a part of `layer`."""
    batch, heads, length, head_size = get_shape(path[-1])
    channel_count = len(layer.weight)
    if not is_same_size(batch * length, math.prod(get_shape(layer.node)[:-1])):
        raise MatchFailure("the operand does not have every row of the projection")
    if count_dynamic_sizes([heads, head_size]) or heads * head_size == channel_count:
        raise MatchFailure("the operand is not a fixed subset of the projection's channels")
    indices = _trace_element_indices(path, channel_count)
    rows, channels = indices // channel_count, indices % channel_count
    if not (channels == channels[:1, :, :1]).all():
        raise MatchFailure("the channels differ between positions")
    row_numbers = torch.arange(rows.shape[0] * rows.shape[2])
    if (rows == row_numbers.view(len(rows), 1, -1, 1)).all():
        sizes, order = [batch, length, heads, head_size], [0, 2, 1, 3]
    elif (rows == row_numbers.view(-1, len(rows)).T[:, None, :, None]).all():
        sizes, order = [length, batch, heads, head_size], [1, 2, 0, 3]
    else:
        raise MatchFailure("the rows are not in batch-major or position-major order")
    projection = layer.select_outputs(channels[0, :, 0].flatten()).create_node(editor)
    return editor.permute(editor.reshape(projection, sizes), order)


def _trace_element_indices(path: list[Node], channel_count: int) -> Tensor:
    """Return, for each element at the end of `path`, its flat index in the first tensor."""
    resolve_size = _create_size_resolver(path[0], channel_count)
    sizes = list(map(resolve_size, get_shape(path[0])))
    indices = torch.arange(math.prod(sizes)).view(sizes)
    for step in path[1:]:
        if is_op(step, aten.reshape):
            indices = indices.reshape(list(map(resolve_size, get_shape(step))))
        elif len(step.all_input_nodes) > 1:
            raise MatchFailure("a slice has dynamic bounds")
        else:
            assert callable(step.target)
            indices = step.target(indices, *step.args[1:], **step.kwargs)
    return indices


def _create_size_resolver(tensor: Node, channel_count: int) -> Callable[[Size], int]:
    """Give each dynamic size its own prime value, so that no two axes agree by coincidence."""
    primes = [prime for prime in _PROBE_SIZES if channel_count % prime]
    values = dict(zip(free_symbols(get_shape(tensor)), primes, strict=False))

    def resolve_size(size: Size) -> int:
        if isinstance(size, int):
            return size
        value = size.node.expr.subs(values)
        if not (value.is_Integer and value > 0):
            raise MatchFailure(f"the size {size} has no valid probe value")
        return int(value)

    return resolve_size
