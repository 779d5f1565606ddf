"""Fusions that give quantized sums and maxima the form that Ethos-U runs fastest.

The NPU works along the last axis in memory, 16 elements at a time. So it sums quickly only along
that axis, and finds maxima quickly only along the others.
"""

import math

import torch
from torch.fx import Node

from edgequant_annotators.arguments import Op, get_shape, has_static_shape

from ...graph import qdq
from ...graph.editor import Editor, MatchFailure
from ...graph.nodes import is_op, source
from ...graph.pass_manager import rewrite
from ...graph.qdq import Grid
from ...graph.quantized_tensor import QuantizedTensor, create_int16_grid
from ...passes.decompose.statistics import get_reduction_axes
from .support import MAX_AXIS_LENGTH, MAX_KERNEL_AREA, MAX_KERNEL_WIDTH

aten = torch.ops.aten

VECTOR_LENGTH = 16


def _match_reduction(quantize: Node, edit: Editor, *ops: Op) -> tuple[QuantizedTensor, list[int]]:
    """Return `x` and the reduced axes longer than 1, for `quantize(op(dequantize(x)))`."""
    reduction = source(quantize)
    if not (is_op(quantize, qdq.QUANTIZE) and is_op(reduction, *ops)):
        raise MatchFailure("not a statically quantized reduction")
    x = source(reduction)
    if not (is_op(x, qdq.DEQUANTIZE) and has_static_shape(x) and get_shape(x)):
        raise MatchFailure("the input is not a quantized tensor with static axes")
    axes = [axis for axis in get_reduction_axes(reduction) if get_shape(x)[axis] > 1]
    return QuantizedTensor(edit.beside(reduction), x), axes


@rewrite(qdq.QUANTIZE)
def transpose_before_extremum(node: Node, edit: Editor) -> Node | None:
    """`amax(x, -1)` becomes `amax(x.mT, -2)`, which is five times faster."""
    x, axes = _match_reduction(node, edit, aten.amax.default, aten.amin.default)
    last_axis = len(x.shape) - 1
    if axes != [last_axis] or last_axis == 0:
        return None
    if x.shape[-2] < VECTOR_LENGTH or x.grid != Grid.of(node):
        return None
    op = aten.amax.default if is_op(source(node), aten.amax) else aten.amin.default
    transposed = x.permute_axes([*range(last_axis - 1), last_axis, last_axis - 1])
    return transposed.apply_op(op, [last_axis - 1], True).reshape_to(get_shape(node)).codes


@rewrite(qdq.QUANTIZE)
def replace_sum_with_convolutions(node: Node, edit: Editor) -> Node | None:
    """`sum(x)` becomes two depthwise convolutions: the mean of each row, then their weighted sum.

    That is faster than an average pool, and unlike a pool it has an output scale of its own.
    """
    x, axes = _match_reduction(node, edit, aten.sum.dim_IntList)
    shape, output_grid = x.shape, Grid.of(node)
    term_count = math.prod(shape[axis] for axis in axes)
    channel_count = math.prod(shape) // term_count
    if not axes or axes == [len(shape) - 1] or not 1 < channel_count <= MAX_AXIS_LENGTH:
        return None
    width = shape[axes[-1]] if len(axes) > 1 else 1
    if width > MAX_KERNEL_WIDTH:
        width = max(w for w in range(1, MAX_KERNEL_WIDTH + 1) if term_count % w == 0)
    height = term_count // width
    if height > MAX_KERNEL_AREA:
        return None
    kept_axes = [axis for axis in range(len(shape)) if axis not in axes]
    x = x.permute_axes(kept_axes + axes).reshape_to([1, channel_count, height, width])
    if width > 1:
        x = x.apply_window_sum(torch.full([channel_count], 1 / width), [1, width], x.grid)
    if output_grid.high > x.grid.high:  # Lowering mishandles a convolution from int8 to int16.
        x = x.requantize_to(create_int16_grid(x.abs_max))
    x = x.apply_window_sum(torch.full([channel_count], float(width)), [height, 1], output_grid)
    return x.reshape_to(get_shape(node)).codes
