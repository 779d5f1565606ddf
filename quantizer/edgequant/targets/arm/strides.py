"""Rewrites that bring convolutions and pools within the limits of Ethos-U55 and U65."""

import math

import torch
from torch.fx import Node

from edgequant_annotators.arguments import get_arguments, get_shape, has_static_shape

from ...graph.editor import Editor, MatchFailure
from ...graph.layers import Layer
from ...graph.nodes import is_float, is_op, source
from ...graph.pass_manager import rewrite
from ...graph.quantized_tensor import NCHW_TO_NHWC, NHWC_TO_NCHW
from ...passes.optimize.windows import MAX_STRIDE, get_window_argument
from .support import (
    MAX_KERNEL_WIDTH,
    get_kernel_size,
    has_small_stride,
    has_u55_max_pool_stride,
)

aten = torch.ops.aten

_HEIGHT, _WIDTH = -2, -1


def _match_image_convolution(node: Node) -> Layer:
    layer = Layer.from_node(node)
    if layer is None or len(get_shape(node)) != 4 or not has_static_shape(node):
        raise MatchFailure("not a convolution of a static batch of images by a constant weight")
    return layer


@rewrite(aten.conv2d)
def fold_stride_into_channels(node: Node, edit: Editor) -> Node | None:
    """A convolution with a stride `s > 3` along one axis becomes one with stride 1 along it.

    Each `s` neighbouring pixels of `C` channels become one pixel of `s * C` channels. The kernel
    is regrouped alike, and its size along that axis becomes `ceil(size / s)`.
    """
    layer = _match_image_convolution(node)
    strides, paddings = get_window_argument(node, "stride"), get_window_argument(node, "padding")
    axis = _WIDTH if strides[_WIDTH] > MAX_STRIDE else _HEIGHT
    stride, padding = strides[axis], paddings[axis]
    if stride <= MAX_STRIDE or layer.groups > 1 or get_window_argument(node, "dilation")[axis] > 1:
        return None
    kernel_size = layer.weight.shape[axis]
    folded_kernel_size = math.ceil(kernel_size / stride)
    padded_length = (get_shape(node)[axis] + folded_kernel_size - 1) * stride

    x = layer.input
    end_padding = padded_length - get_shape(x)[axis] - padding
    if padding or end_padding > 0:
        amounts = _get_padding_amounts(axis, padding, max(end_padding, 0))
        x = edit(aten.constant_pad_nd.default, x, amounts, 0.0)
    if end_padding < 0:
        x = edit.narrow(x, 4 + axis, 0, padded_length)
    x = _fold_columns(x, stride, edit) if axis == _WIDTH else _fold_rows(x, stride, edit)

    amounts = _get_padding_amounts(axis, 0, folded_kernel_size * stride - kernel_size)
    weight = torch.nn.functional.pad(layer.weight, amounts)
    weight = weight.unflatten(axis, (folded_kernel_size, stride)).movedim(axis, 1).flatten(1, 2)
    strides[axis], paddings[axis] = 1, 0
    stored_weight = edit.constant(weight, get_arguments(node)["weight"])
    return edit.copy_node(node, input=x, weight=stored_weight, stride=strides, padding=paddings)


def _get_padding_amounts(axis: int, before: int, after: int) -> list[int]:
    return [before, after] if axis == _WIDTH else [0, 0, before, after]


def _fold_columns(x: Node, count: int, edit: Editor) -> Node:
    """Stack each `count` columns along the channels, which moves no data in NHWC."""
    batch_size, channel_count, height, width = get_shape(x)
    folded_shape = [batch_size, height, width // count, count * channel_count]
    return edit.permute(edit.reshape(edit.permute(x, NCHW_TO_NHWC), folded_shape), NHWC_TO_NCHW)


def _fold_rows(x: Node, count: int, edit: Editor) -> Node:
    """Stack each `count` rows along the channels, without a transpose."""
    batch_size, channel_count, height, width = get_shape(x)
    long_rows = edit.reshape(x, [batch_size, channel_count, height // count, count * width])
    phases = [edit.narrow(long_rows, 3, i * width, (i + 1) * width) for i in range(count)]
    return edit(aten.cat.default, phases, 1)


@rewrite(aten.conv2d)
def transpose_wide_kernel(node: Node, edit: Editor) -> Node | None:
    """`conv(x, w)` becomes `conv(x.mT, w.mT).mT` if the kernel is too wide, but not too high.

    For a 1-d convolution the transposes are reshapes.
    """
    layer = _match_image_convolution(node)
    kernel_height, kernel_width = get_kernel_size(node)
    if not kernel_height <= MAX_KERNEL_WIDTH < kernel_width:
        return None
    swapped_arguments = {
        name: get_window_argument(node, name)[::-1] for name in ("stride", "padding", "dilation")
    }
    x = _swap_height_and_width(layer.input, edit)
    weight = edit.constant(layer.weight.mT, get_arguments(node)["weight"])
    transposed = edit.copy_node(node, input=x, weight=weight, **swapped_arguments)
    return _swap_height_and_width(transposed, edit)


def _swap_height_and_width(x: Node, edit: Editor) -> Node:
    batch_size, channel_count, height, width = get_shape(x)
    if 1 in (height, width):
        return edit.reshape(x, [batch_size, channel_count, width, height])
    return edit.permute(x, [0, 1, 3, 2])


@rewrite(aten.conv2d, aten.avg_pool2d, aten.max_pool2d)
def replace_large_stride_with_slice(node: Node, edit: Editor) -> Node | None:
    """`op(x, stride=a * b)` becomes `op(x, stride=a)[::b]`, with the largest `a` up to 3."""
    if not is_float(node) or len(get_shape(node)) != 4 or not has_static_shape(node):
        return None
    is_supported = has_small_stride(node)
    if is_op(node, aten.max_pool2d):
        is_supported = has_u55_max_pool_stride(node)
    if is_supported or get_arguments(node).get("ceil_mode"):
        return None
    strides = get_window_argument(node, "stride")
    small_strides = [
        max(factor for factor in range(1, MAX_STRIDE + 1) if stride % factor == 0)
        for stride in strides
    ]
    result = edit.copy_node(node, input=source(node), stride=small_strides)
    for axis, stride, small_stride in zip((2, 3), strides, small_strides, strict=True):
        if stride != small_stride:
            length = get_shape(result)[axis]
            result = edit(aten.slice_copy.Tensor, result, axis, 0, length, stride // small_stride)
    return result


# In order of preference.
RULES = (
    fold_stride_into_channels,
    transpose_wide_kernel,
    replace_large_stride_with_slice,
)
