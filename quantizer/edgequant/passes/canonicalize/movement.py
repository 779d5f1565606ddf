"""Writes all data movement as `reshape`, `permute_copy`, `slice_copy`, splits and `cat`."""

import operator
from collections.abc import Sequence

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from edgequant_annotators.arguments import get_arguments, get_shape, has_static_shape
from edgequant_annotators.op_categories import ARITHMETIC_OPS, PERMUTE_OPS, SLICE_OPS, VIEW_OPS

from ...graph.editor import Editor, replace_node
from ...graph.nodes import (
    are_sizes_equal,
    count_dynamic_sizes,
    get_dtype,
    get_results,
    get_sole_user,
    has_same_shape,
    is_op,
    is_same_size,
    is_tensor,
    source,
)
from ...graph.pass_manager import rewrite
from .canonical import bypass_op

aten = torch.ops.aten


@rewrite(
    *VIEW_OPS,
    *(aten._unsafe_view, aten.view_as, aten.reshape_as, aten.unflatten),
    *(aten.squeeze_copy, aten.unsqueeze_copy),
)
def canonicalize_reshape(node: Node, editor: Editor) -> Node | None:
    """Any chain of views -> one `reshape`, with -1 for a single dynamic size."""
    x, shape = source(node), get_shape(node)
    if "dtype" in get_arguments(node):  # `view(dtype)` reinterprets the bytes
        return None
    if has_same_shape(x, node):
        return bypass_op(node)
    if is_op(x, aten.reshape):
        return editor.reshape(source(x), shape)
    has_size_nodes = len(node.all_input_nodes) > 1
    if is_op(node, aten.reshape) and (not has_size_nodes or count_dynamic_sizes(shape) > 1):
        return None
    return editor.reshape(x, shape)


def get_permutation(node: Node) -> list[int]:
    """Return the input axis of each output axis of a transposing op."""
    # Axis i of the probe has size i + 2, so each output size identifies an input axis.
    probe = torch.empty(tuple(range(2, len(get_shape(node)) + 2)), device="meta")
    assert callable(node.target)
    return [size - 2 for size in node.target(probe, *node.args[1:], **node.kwargs).shape]


@rewrite(
    *PERMUTE_OPS,
    *(aten.transpose, aten.transpose_copy, aten.t, aten.t_copy, aten.swapaxes, aten.swapdims),
    *(aten.movedim, aten.moveaxis, aten.numpy_T, aten.mT),
)
def canonicalize_permute(node: Node, editor: Editor) -> Node | None:
    """Any chain of transposes -> one `permute_copy`, or a `reshape` if only unit axes move."""
    x, order = source(node), get_permutation(node)
    if order == sorted(order):
        return bypass_op(node)
    reduced_order = _get_reduced_permutation(node)
    if reduced_order == sorted(reduced_order) and count_dynamic_sizes(get_shape(node)) <= 1:
        return editor.reshape(x, get_shape(node))
    if is_op(x, aten.permute_copy):
        return editor.permute(source(x), [get_permutation(x)[axis] for axis in order])
    return None if is_op(node, aten.permute_copy) else editor.permute(x, order)


@rewrite(aten.reshape)
def merge_permutes_across_reshape(node: Node, editor: Editor) -> Node | None:
    """`permute(reshape(permute(x)))` -> one permute, if the reshape only changes unit axes."""
    first, second = source(node), get_sole_user(node)
    if not (is_op(first, aten.permute_copy) and second and is_op(second, aten.permute_copy)):
        return None
    sizes = _drop_unit_sizes(get_shape(node))
    if count_dynamic_sizes(sizes) > 1:
        return None
    if not are_sizes_equal(_drop_unit_sizes(get_shape(first)), sizes):
        return None
    x, editor = source(first), Editor(second)
    first_order, second_order = _get_reduced_permutation(first), _get_reduced_permutation(second)
    squeezed = editor.reshape(x, _drop_unit_sizes(get_shape(x)))
    merged = editor.permute(squeezed, [first_order[axis] for axis in second_order])
    replace_node(second, editor.reshape(merged, get_shape(second)))
    return node


def _drop_unit_sizes(sizes: Sequence[int]) -> list[int]:
    return [size for size in sizes if not is_same_size(size, 1)]


def _get_reduced_permutation(permute: Node) -> list[int]:
    """Return the permutation as it would be if the tensor had no axes of size 1."""
    input_shape = get_shape(source(permute))
    axes = [axis for axis in get_permutation(permute) if not is_same_size(input_shape[axis], 1)]
    return [sorted(axes).index(axis) for axis in axes]


def get_slice_bounds(node: Node) -> tuple[int, int, int] | None:
    """Return the axis, start and end of a slice, if they are static and its step is 1."""
    arguments = get_arguments(node)
    axis = arguments["dim"] % len(get_shape(node))
    size, start, end = get_shape(source(node))[axis], arguments["start"], arguments["end"]
    if arguments["step"] != 1 or isinstance(start, Node) or isinstance(end, Node):
        return None
    if not isinstance(size, int):
        return (axis, 0, 1) if _is_first_element(size, start or 0, end) else None
    start, end, _ = slice(start, end).indices(size)
    return axis, start, end


def _is_first_element(size: int, start: int, end: int | None) -> bool:
    """Only `0:1` is within the bounds of a dynamic axis of any non-zero size."""
    return (start, end) == (0, 1) and statically_known_true(size >= 1)


@rewrite(*SLICE_OPS)
def canonicalize_slice(node: Node, editor: Editor) -> Node | None:
    """Any chain of slices of one axis -> one `slice_copy` with explicit bounds."""
    x, bounds = source(node), get_slice_bounds(node)
    if has_same_shape(x, node):
        return bypass_op(node)
    if bounds is None:
        return None
    axis, start, end = bounds
    if start >= end:
        return None
    if is_op(x, aten.slice_copy) and (outer_bounds := get_slice_bounds(x)):
        outer_axis, offset, _ = outer_bounds
        if outer_axis == axis:
            return editor.narrow(source(x), axis, offset + start, offset + end)
    return None if is_op(node, aten.slice_copy) else editor.narrow(x, axis, start, end)


@rewrite(aten.select, aten.select_copy, aten.narrow)
def convert_select_to_slice(node: Node, editor: Editor) -> Node | None:
    """`x.select(axis, i)` -> `reshape(slice_copy(x, axis, i, i + 1))`, and `narrow` likewise."""
    arguments, x = get_arguments(node), source(node)
    size, length = get_shape(x)[arguments["dim"]], arguments.get("length", 1)
    start = arguments.get("index", arguments.get("start"))
    if not (isinstance(start, int) and isinstance(length, int)):
        return None
    if isinstance(size, int):
        start = start + size if start < 0 else start
    elif not _is_first_element(size, start, start + length):
        return None
    selection = editor.narrow(x, arguments["dim"], start, start + length)
    return editor.reshape(selection, get_shape(node))


@rewrite(aten.unbind, aten.split, aten.chunk, aten.tensor_split, aten.split_copy)
def canonicalize_split(node: Node, editor: Editor) -> Node | None:
    """`unbind`, `chunk` and the other splits of an axis of static size -> `split_with_sizes`."""
    x, axis = source(node), get_arguments(node)["dim"]
    sizes = [1 if is_op(node, aten.unbind) else chunk.shape[axis] for chunk in node.meta["val"]]
    if count_dynamic_sizes(sizes) or 0 in sizes or not is_same_size(sum(sizes), get_shape(x)[axis]):
        return None
    split = editor(aten.split_with_sizes.default, x, sizes, axis)
    for result in get_results(node):
        chunk = editor(operator.getitem, split, result.args[1])
        replace_node(result, editor.reshape(chunk, get_shape(result)))
    return node


@rewrite(aten.stack, aten.concat, aten.concatenate, aten.cat)
def canonicalize_cat(node: Node, editor: Editor) -> Node | None:
    """`stack` and `concat` -> `cat` of at least two non-empty tensors."""
    arguments = get_arguments(node)
    axis, tensors = arguments["dim"] % len(get_shape(node)), list(arguments["tensors"])
    if is_op(node, aten.stack):
        sizes = [1 if index == axis else size for index, size in enumerate(get_shape(node))]
        tensors = [editor.reshape(tensor, sizes) for tensor in tensors]
    # An empty tensor takes part in type promotion, so it stays unless the dtypes are equal.
    if all(get_dtype(tensor) == get_dtype(node) for tensor in tensors):
        tensors = [tensor for tensor in tensors if not _is_empty(tensor)] or tensors
    if len(tensors) == 1:
        return editor.reshape(tensors[0], get_shape(node))
    if is_op(node, aten.cat) and tensors == list(arguments["tensors"]):
        return None
    return editor(aten.cat.default, tensors, axis)


def _is_empty(tensor: Node) -> bool:
    return any(is_same_size(size, 0) for size in get_shape(tensor))


@rewrite(aten.expand, aten.expand_as, aten.broadcast_to, aten.expand_copy)
def drop_expand(node: Node, editor: Editor) -> Node | None:
    """An `expand` that repeats nothing -> its input, or a `reshape`."""
    x = source(node)
    if has_same_shape(x, node):
        return bypass_op(node)
    if has_static_shape(node) and is_same_size(x.meta["val"].numel(), node.meta["val"].numel()):
        return editor.reshape(x, get_shape(node))
    return None


@rewrite(*ARITHMETIC_OPS)
def drop_explicit_broadcast(node: Node, editor: Editor) -> Node | None:
    """`x + expand(y)` -> `x + y`, if the result keeps its shape and dtype."""
    if not all(map(is_tensor, node.args[:2])):
        return None
    for name, operand in get_arguments(node).items():
        if is_op(operand, aten.expand, aten.expand_as):
            candidate = editor.copy_node(node, **{name: source(operand)})
            if has_same_shape(candidate, node) and get_dtype(candidate) == get_dtype(node):
                return candidate
    return None


RULES = (
    canonicalize_reshape,
    canonicalize_permute,
    merge_permutes_across_reshape,
    canonicalize_slice,
    convert_select_to_slice,
    canonicalize_split,
    canonicalize_cat,
    drop_expand,
    drop_explicit_broadcast,
)
