"""Data movement in terms of slices, `cat` and gathers, and matrix products in terms of `bmm`."""

import dataclasses
import math

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from edgequant_annotators.arguments import get_arguments, get_shape, has_static_shape, to_list

from ...graph.editor import Editor, replace_node
from ...graph.masks import find_masked_tensors
from ...graph.nodes import get_dtype, is_float, is_op, source
from ...graph.pass_manager import rewrite
from .tracing import create_composite_decomposition, decomposition

aten = torch.ops.aten

# Ops that PyTorch itself defines in terms of others.
decompose_composite = dataclasses.replace(
    create_composite_decomposition(
        *(aten.einsum, aten.matmul, aten.tensordot, aten.outer, aten.linalg_norm),
        *(aten.tile, aten.repeat_interleave, aten.expand_as, aten.broadcast_to),
    ),
    name="decompose_composite",
)


@decomposition(aten.baddbmm, aten.addmm)
def decompose_addmm(x: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> Tensor:
    product = left @ right * alpha
    return product + x * beta if beta else product


@decomposition(aten.mv, aten.dot)
def decompose_vector_product(x: Tensor, vector: Tensor) -> Tensor:
    return (x.reshape(-1, len(vector)) @ vector[:, None]).reshape(x.shape[:-1])


@decomposition(aten.max_pool1d)
def decompose_max_pool1d(
    x: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> Tensor:
    """A 1-d pool is a 2-d pool of height 1."""
    window = [1, *kernel_size], [1, *(stride or kernel_size)], [0, *padding], [1, *dilation]
    pooled: Tensor = aten.max_pool2d_with_indices(x.unsqueeze(-2), *window, ceil_mode)[0]
    return pooled.squeeze(-2)


@decomposition(aten.avg_pool1d)
def decompose_avg_pool1d(
    x: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
) -> Tensor:
    """A 1-d pool is a 2-d pool of height 1."""
    window = [1, *kernel_size], [1, *(stride or kernel_size)], [0, *padding]
    pooled: Tensor = aten.avg_pool2d(x.unsqueeze(-2), *window, ceil_mode, count_include_pad)
    return pooled.squeeze(-2)


def are_indices_used(node: Node) -> bool:
    """Return whether the second result of an op that returns `(values, indices)` has a user."""
    return any(getitem.args[1] == 1 and getitem.users for getitem in node.users)


@rewrite(aten.max_pool2d_with_indices)
def drop_max_pool_indices(node: Node, edit: Editor) -> Node | None:
    """`max_pool2d_with_indices(x)[0]` becomes `max_pool2d(x)`."""
    if are_indices_used(node):
        return None
    values = edit.copy_node(node, aten.max_pool2d.default)
    for getitem in list(node.users):
        replace_node(getitem, values)
    return node


@rewrite(aten.conv2d, aten.conv_transpose2d, aten.avg_pool2d, aten.max_pool2d)
def add_batch_axis(node: Node, edit: Editor) -> Node | None:
    """`op(x)` on `[C, H, W]` becomes `op(x[None])[0]`, since integer kernels take four axes."""
    if len(get_shape(node)) != 3 or not is_float(node):
        return None
    batch = edit.reshape(source(node), [1, *get_shape(source(node))])
    return edit.reshape(edit.copy_node(node, input=batch), get_shape(node))


@decomposition(aten.adaptive_avg_pool2d, aten._adaptive_avg_pool2d)
def decompose_adaptive_avg_pool(x: Tensor, output_size: list[int]) -> Tensor:
    """Along each axis, output `i` of `n` is the mean of `x[floor(i L / n) : ceil((i+1) L / n)]`."""
    for axis, window_count in zip((-2, -1), output_size, strict=True):
        length = x.shape[axis]
        if window_count == length:
            continue
        means = []
        for index in range(window_count):
            start = index * length // window_count
            end = math.ceil((index + 1) * length / window_count)
            means.append(x.narrow(axis, start, end - start).mean(axis, True))
        x = torch.cat(means, axis)
    return x


@decomposition(aten.roll)
def decompose_roll(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    """Each shift swaps the two parts of an axis."""
    rolled = x if dims else x.flatten()
    for shift, axis in zip(shifts, dims or [0], strict=True):
        if split_index := -shift % rolled.shape[axis]:
            head, tail = rolled.tensor_split([split_index], axis)
            rolled = torch.cat([tail, head], axis)
    return rolled.reshape(x.shape)


def _get_padding_source_index(mode: str, index: int, length: int) -> int:
    """Return the index in `range(length)` that padding copies to the out-of-range `index`."""
    last = length - 1
    if mode == "reflect":
        return last - abs(last - abs(index))
    return min(max(index, 0), last) if mode == "replicate" else index % length


@decomposition(aten.pad)
def decompose_border_padding(
    x: Tensor, pad: list[int], mode: str, value: float | None
) -> Tensor | None:
    """Reflect, replicate and circular padding become a `cat` of slices of `x`."""
    if mode == "constant" or min(pad) < 0:
        return None
    for axis_from_end, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        axis = -axis_from_end
        length = x.shape[axis]
        borders = [
            x.narrow(axis, _get_padding_source_index(mode, index, length), 1)
            for index in (*range(-before, 0), *range(length, length + after))
        ]
        x = torch.cat([*borders[:before], x, *borders[before:]], axis)
    return x


@decomposition(aten.slice_scatter)
def decompose_slice_scatter(
    x: Tensor, values: Tensor, dim: int, start: int | None, end: int | None, step: int
) -> Tensor | None:
    start, end, _ = slice(start, end).indices(x.shape[dim])
    if step != 1 or start >= end:
        return None
    before, _, after = x.tensor_split([start, end], dim)
    return torch.cat([before, values, after], dim)


@decomposition(aten.select_scatter)
def decompose_select_scatter(x: Tensor, values: Tensor, dim: int, index: int) -> Tensor:
    index %= x.shape[dim]
    return x.slice_scatter(values.unsqueeze(dim), dim, index, index + 1)


@decomposition(aten.index_copy)
def decompose_index_copy(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    return x.movedim(dim, 0).index_put([index], values.movedim(dim, 0)).movedim(0, dim)


@decomposition(aten.gather)
def decompose_gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor | None:
    """Any `gather` becomes one along the rows of a matrix, the only form that TOSA has."""
    if not x.dim() or x.dim() != index.dim() or not index.numel():
        return None
    x, index = x.movedim(dim, -1), index.movedim(dim, -1)
    if x.dim() == 2 and dim % 2 == 1 and len(x) == len(index):
        return None
    for axis, size in enumerate(index.shape[:-1]):
        x = x.narrow(axis, 0, size)
    gathered = x.reshape(-1, x.shape[-1]).gather(1, index.reshape(-1, index.shape[-1]))
    return gathered.reshape(index.shape).movedim(-1, dim)


@decomposition(aten.as_strided, aten.as_strided_copy)
def decompose_as_strided(
    x: Tensor, sizes: list[int], strides: list[int], offset: int | None
) -> Tensor | None:
    """A strided view of a tensor that fills its storage is an `index_select` of its elements."""
    if not x.is_contiguous() or x.storage_offset() or x.untyped_storage().nbytes() != x.nbytes:
        return None
    indices = torch.arange(x.numel(), device=x.device).as_strided(sizes, strides, offset)
    return x.flatten().index_select(0, indices.flatten()).reshape(sizes)


@rewrite(aten.tril, aten.triu)
def replace_triangle_with_product(node: Node, edit: Editor) -> Node | None:
    """`tril(x)` becomes `x * tril(ones)`, unless `x` holds mask values, which may be infinite."""
    if not is_float(node) or not has_static_shape(node):
        return None
    if source(node) in find_masked_tensors(node.graph):
        return None
    ones = torch.ones(get_shape(node)[-2:], dtype=get_dtype(node), device=node.meta["val"].device)
    return edit(aten.mul.Tensor, source(node), edit.copy_node(node, input=edit.constant(ones)))


@rewrite(aten.embedding, aten.index_select, aten.index, aten.index_put, aten.gather)
def cast_indices_to_int32(node: Node, edit: Editor) -> Node | None:
    """`op(x, int64 indices)` becomes `op(x, int32(indices))`: an accelerator has no int64."""
    name = "index" if is_op(node, aten.index_select, aten.gather) else "indices"
    indices = get_arguments(node)[name]
    int64_indices = [index for index in to_list(indices) if get_dtype(index) == torch.int64]
    if not is_float(node) or not int64_indices:
        return None
    casts = {x: edit(aten._to_copy.default, x, dtype=torch.int32) for x in int64_indices}
    return edit.copy_node(node, **{name: map_arg(indices, lambda x: casts.get(x, x))})


# Bring pools and convolutions to the form with four axes and one result.
WINDOW_RULES = (decompose_max_pool1d, decompose_avg_pool1d, drop_max_pool_indices, add_batch_axis)
RULES = (
    *WINDOW_RULES,
    decompose_gather,
    decompose_as_strided,
    decompose_addmm,
    decompose_vector_product,
    decompose_adaptive_avg_pool,
    decompose_roll,
    decompose_border_padding,
    decompose_slice_scatter,
    decompose_select_scatter,
    decompose_index_copy,
    replace_triangle_with_product,
    decompose_composite,
)
