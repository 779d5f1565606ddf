"""Rewrites the convolutions for which XNNPACK has only slow kernels."""

import math

import torch
import torch.nn.functional as F
from torch.fx import Node

from edgequant_annotators.arguments import get_arguments, get_shape, has_static_shape

from ...graph.editor import Editor
from ...graph.layers import Layer
from ...graph.nodes import is_op
from ...graph.pass_manager import rewrite
from ...passes.optimize import windows

aten = torch.ops.aten

# The kernels pad the input channels of each tap, and the output channels, to a multiple of this.
CHANNEL_TILE = 8
# With a smaller stride, rearranging the samples saves too little.
MIN_FRAME_SIZE = 4


@rewrite(aten.conv2d)
def convert_thin_patches_to_linear(node: Node, editor: Editor) -> Node | None:
    """As `convert_patches_to_linear`, for fewer input channels than `CHANNEL_TILE`.

    With more channels, the convolution is faster than rearranging the pixels.
    """
    if get_shape(get_arguments(node)["weight"])[1] >= CHANNEL_TILE:
        return None
    return windows.convert_patches_to_linear.replacement(node, editor)


@rewrite(aten.conv2d, aten.conv_transpose2d)
def merge_small_groups(node: Node, editor: Editor) -> Node | None:
    """Merge groups into block-diagonal ones with up to `CHANNEL_TILE` output channels.

    Each kernel computes at least that many outputs of a group at once, so the zeros cost nothing,
    and fewer groups have less overhead. A depthwise `conv2d` has a kernel of its own.
    """
    layer = Layer.from_node(node)
    if layer is None or layer.groups == 1:
        return None
    _, outputs, inputs, _ = layer.blocks.shape
    if outputs == inputs == 1 and is_op(node, aten.conv2d):
        return None
    factors = [n for n in range(2, CHANNEL_TILE // outputs + 1) if layer.groups % n == 0]
    if not factors:
        return None
    factor = factors[-1]
    # Each weight layout lists all channels of one side, and one group's channels of the other.
    rows, columns, *kernel_sizes = layer.weight.shape
    blocks = layer.weight.reshape(-1, factor, rows // layer.groups, 1, columns, *kernel_sizes)
    diagonal = torch.eye(factor, dtype=torch.bool, device=blocks.device)
    merged = blocks.where(diagonal.view(factor, 1, factor, 1, 1, 1), 0)
    weight = merged.reshape(rows, factor * columns, *kernel_sizes)
    return Layer(node, weight, layer.bias).create_node(editor, groups=layer.groups // factor)


@rewrite(aten.conv2d)
def stack_strided_samples(node: Node, editor: Editor) -> Node | None:
    """A 1-d convolution of few channels with stride `s` -> stride 1 on frames of `s` samples.

    `[N, C, 1, L]` becomes `[N, C * s, 1, L / s]`, which fills the channel tile of the kernels.
    """
    layer = windows.match_dense_conv2d(node)
    if layer is None or layer.groups > 1 or not has_static_shape(layer.input):
        return None
    batch, channels, height, length = get_shape(layer.input)
    stride, kernel_size = windows.get_window_argument(node, "stride")[1], layer.weight.shape[3]
    vertical_padding, padding = windows.get_window_argument(node, "padding")
    if height > 1 or vertical_padding or 2 * channels >= CHANNEL_TILE:
        return None
    if not MIN_FRAME_SIZE <= stride <= kernel_size:
        return None
    tap_count = math.ceil(kernel_size / stride)
    frame_count = get_shape(node)[3] + tap_count - 1
    trailing_padding = frame_count * stride - length - padding
    x = layer.input
    if trailing_padding < 0:
        x = editor.narrow(x, 3, 0, length + trailing_padding)
    if padding or trailing_padding > 0:
        x = editor(aten.constant_pad_nd.default, x, [padding, max(trailing_padding, 0)], 0.0)
    x = editor.permute(editor.reshape(x, [batch, channels, frame_count, stride]), [0, 1, 3, 2])
    x = editor.reshape(x, [batch, channels * stride, 1, frame_count])
    weight = F.pad(layer.weight, [0, tap_count * stride - kernel_size])
    weight = weight.reshape(-1, channels, tap_count, stride).mT
    weight = weight.reshape(-1, channels * stride, 1, tap_count)
    stacked = Layer(node, weight, layer.bias)
    return stacked.create_node(editor, input=x, stride=[1, 1], padding=[0, 0])
