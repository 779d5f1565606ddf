"""Rewrites convolutions and pools into forms whose strides and padding an accelerator supports."""

import math

import torch
import torch.nn.functional as F
from torch.fx import Node

from edgequant_annotators.arguments import get_arguments, get_shape, has_static_shape, to_list

from ...graph.editor import Editor
from ...graph.layers import Layer
from ...graph.nodes import get_consumers, is_op, source
from ...graph.pass_manager import rewrite

aten = torch.ops.aten

MAX_STRIDE = 3
# On smaller images, stacking rows costs more than it saves.
MIN_STACKED_PIXELS = 4096
MAX_STACKED_CHANNELS = 4
# The number of multiply-adds that take an NPU as long as copying one value.
_MACS_PER_COPY = 128
_DEPTHWISE_MACS_PER_COPY = 12


def get_window_argument(node: Node, name: str, rank: int = 2) -> list[int]:
    """Return an argument of a convolution or pool with one value for each spatial axis.

    Args:
        node: The op, which must have numeric padding.
        name: `kernel_size`, `stride`, `padding` or `dilation`.
        rank: The number of spatial axes.
    """
    arguments = get_arguments(node)
    # A pool's stride defaults to its kernel size.
    values = to_list(arguments[name]) or to_list(arguments["kernel_size"])
    return values * (rank // len(values))


def match_dense_conv2d(node: Node) -> Layer | None:
    """Return the layer if `node` is a batched, undilated `conv2d` with numeric padding."""
    layer = Layer.from_node(node)
    if layer is None or len(get_shape(node)) != 4:
        return None
    if isinstance(get_arguments(node)["padding"], str):
        return None
    return layer if get_window_argument(node, "dilation") == [1, 1] else None


@rewrite(aten.conv2d)
def convert_patches_to_linear(node: Node, editor: Editor) -> Node | None:
    """`conv2d` with `stride == kernel_size > MAX_STRIDE` -> `linear` on the flattened patches."""
    layer = match_dense_conv2d(node)
    if layer is None or layer.groups > 1 or not has_static_shape(node):
        return None
    _, channels, patch_height, patch_width = layer.weight.shape
    if get_window_argument(node, "stride") != [patch_height, patch_width]:
        return None
    if max(patch_height, patch_width) <= MAX_STRIDE or any(get_window_argument(node, "padding")):
        return None
    batch, _, rows, columns = get_shape(node)
    x = editor.narrow(layer.input, 2, 0, rows * patch_height)
    x = editor.narrow(x, 3, 0, columns * patch_width)
    # Two swaps of adjacent axes, because Vela takes ten steps for one permutation of five axes.
    x = editor.reshape(x, [batch, channels, rows, patch_height * columns * patch_width])
    x = editor.permute(x, [0, 2, 1, 3])
    x = editor.reshape(x, [batch * rows, channels * patch_height, columns, patch_width])
    x = editor.permute(x, [0, 2, 1, 3])
    x = editor.reshape(x, [batch, rows * columns, channels * patch_height * patch_width])
    arguments = get_arguments(node)
    weight = editor.constant(layer.weight.flatten(1), arguments["weight"])
    tokens = editor(aten.linear.default, x, weight, arguments["bias"])
    return editor.reshape(editor.permute(tokens, [0, 2, 1]), get_shape(node))


@rewrite(aten.avg_pool2d, aten.max_pool2d)
def convert_global_pool_to_reduction(node: Node, editor: Editor) -> Node | None:
    """A pool over the whole feature map -> `mean` or `amax`, which have no stride."""
    x = source(node)
    if not has_static_shape(x) or get_arguments(node).get("divisor_override"):
        return None
    is_global = get_window_argument(node, "kernel_size") == list(get_shape(x)[-2:])
    if not is_global or any(get_window_argument(node, "padding")):
        return None
    op = aten.amax.default if is_op(node, aten.max_pool2d) else aten.mean.dim
    return editor(op, x, [-2, -1], True)


@rewrite(aten.conv2d)
def absorb_padding(node: Node, editor: Editor) -> Node | None:
    """`conv2d(zero_pad(x))` -> `conv2d(x)` with padding, if that costs less than the copy.

    A convolution pads both sides equally. Zero taps in the kernel compensate for the difference.
    """
    layer, pad = match_dense_conv2d(node), source(node)
    if layer is None or not is_op(pad, aten.constant_pad_nd) or not has_static_shape(pad):
        return None
    amounts = [*get_arguments(pad)["pad"], 0, 0]
    if get_arguments(pad)["value"] or min(amounts) < 0 or any(amounts[4:]):
        return None
    if max(get_window_argument(node, "stride")) > MAX_STRIDE:
        return None
    left, right, top, bottom = amounts[:4]
    vertical, horizontal = max(top, bottom), max(left, right)
    zero_taps = [horizontal - left, horizontal - right, vertical - top, vertical - bottom]
    weight = F.pad(layer.weight, zero_taps)
    pixel_count = math.prod(get_shape(node)) // len(weight)
    added_macs = (weight.numel() - layer.weight.numel()) * pixel_count
    macs_per_copy = _DEPTHWISE_MACS_PER_COPY if layer.groups > 1 else _MACS_PER_COPY
    if added_macs > macs_per_copy * math.prod(get_shape(pad)):
        return None
    own_vertical, own_horizontal = get_window_argument(node, "padding")
    return editor.copy_node(
        node,
        input=source(pad),
        weight=editor.constant(weight, get_arguments(node)["weight"]),
        padding=[own_vertical + vertical, own_horizontal + horizontal],
    )


@rewrite(aten.conv2d)
def stack_input_rows(node: Node, editor: Editor) -> Node | None:
    """A stride-2 `conv2d` of an input image -> one of vertical stride 1 on stacked pairs of rows.

    `[N, C, H, W]` becomes `[N, 2C, H / 2, W]`. Backends process at least 8 channels at once, so
    6 channels cost no more than 3, and the kernel has half as many rows.
    """
    layer, x = match_dense_conv2d(node), source(node)
    if layer is None or layer.groups > 1 or not _is_stackable_image(x):
        return None
    batch, channels, height, width = get_shape(x)
    vertical_stride, horizontal_stride = get_window_argument(node, "stride")
    vertical_padding, horizontal_padding = get_window_argument(node, "padding")
    # With odd padding, a leading zero tap aligns the kernel with the pairs.
    kernel_height, leading_taps = layer.weight.shape[2], vertical_padding % 2
    pair_count = math.ceil((kernel_height + leading_taps) / 2)
    if vertical_stride != 2 or pair_count >= kernel_height:
        return None
    trailing_taps = 2 * pair_count - kernel_height - leading_taps
    weight = F.pad(layer.weight, [0, 0, leading_taps, trailing_taps])
    weight = weight.unflatten(2, (pair_count, 2)).movedim(3, 1).flatten(1, 2)
    # A permute here would merge with the backend's own into one that takes Vela five steps.
    x = editor.reshape(x, [batch, channels, height // 2, 2 * width])
    halves = [editor.narrow(x, 3, start, start + width) for start in (0, width)]
    x = editor(aten.cat.default, halves, 1)
    top = math.ceil(vertical_padding / 2)
    bottom = get_shape(node)[2] + pair_count - 1 - height // 2 - top
    if top != bottom:  # a convolution pads both sides equally
        x, top = editor(aten.constant_pad_nd.default, x, [0, 0, top, bottom], 0.0), 0
    return editor.copy_node(
        node,
        input=x,
        weight=editor.constant(weight, get_arguments(node)["weight"]),
        stride=[1, horizontal_stride],
        padding=[top, horizontal_padding],
    )


def _is_stackable_image(x: Node) -> bool:
    if x.op != "placeholder" or not has_static_shape(x) or len(get_consumers(x)) > 1:
        return False
    _, channels, height, width = get_shape(x)
    return (
        height % 2 == 0
        and 1 < channels <= MAX_STACKED_CHANNELS
        and height * width >= MIN_STACKED_PIXELS
        and x.meta["val"].is_contiguous()
    )


@rewrite(aten.avg_pool2d)
def remove_divisor_override(node: Node, editor: Editor) -> Node | None:
    """`avg_pool2d(x, divisor_override=d)` -> `avg_pool2d(x) * (window area / d)`."""
    arguments = get_arguments(node)
    if not arguments["divisor_override"] or arguments["ceil_mode"]:
        return None
    mean = editor.copy_node(node, count_include_pad=True, divisor_override=None)
    factor = math.prod(get_window_argument(node, "kernel_size")) / arguments["divisor_override"]
    return editor(aten.mul.Tensor, mean, factor)


RULES = (
    remove_divisor_override,
    convert_patches_to_linear,
    absorb_padding,
    convert_global_pool_to_reduction,
)
