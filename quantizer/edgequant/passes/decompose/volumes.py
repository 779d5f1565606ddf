"""3-d pools and convolutions as 2-d ones. ExecuTorch has no 3-d pool, and only a slow conv3d."""

import math

import torch
from torch.fx import Node

from edgequant_annotators.arguments import get_arguments, get_shape, has_static_shape

from ...graph.editor import Editor
from ...graph.layers import Layer
from ...graph.nodes import get_short_op_name, source
from ...graph.pass_manager import rewrite
from ..optimize.windows import get_window_argument

aten = torch.ops.aten

# The value of each window argument that leaves an axis unchanged.
_IDENTITY_WINDOW = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}


@rewrite(aten.max_pool3d, aten.avg_pool3d)
def decompose_pool3d(node: Node, editor: Editor) -> Node | None:
    """A 3-d pool -> a 2-d pool over height and width, then one over depth.

    The maximum or the mean over a box is separable along its axes.
    """
    arguments = get_arguments(node)
    if arguments.get("divisor_override"):
        return None
    names = [name for name in _IDENTITY_WINDOW if name in arguments]
    window = {name: get_window_argument(node, name, 3) for name in names}
    op = getattr(aten, get_short_op_name(node).replace("3d", "2d")).default
    *batch, channels, depth, height, width = get_shape(source(node))
    batch_size, output_area = math.prod(batch), math.prod(get_shape(node)[-2:])
    stages = (
        ([batch_size, channels * depth, height, width], {n: window[n][1:] for n in names}),
        (
            [batch_size, channels, depth, output_area],
            {name: [window[name][0], _IDENTITY_WINDOW[name]] for name in names},
        ),
    )
    x = source(node)
    for sizes, stage_window in stages:
        if stage_window["kernel_size"] + stage_window["stride"] != [1] * 4:
            x = editor.copy_node(node, op, input=editor.reshape(x, sizes), **stage_window)
    return editor.reshape(x, get_shape(node))


@rewrite(aten.adaptive_avg_pool3d)
def decompose_adaptive_pool3d(node: Node, editor: Editor) -> Node | None:
    """`adaptive_avg_pool3d` -> `mean` for size 1, else two adaptive 2-d pools as above."""
    x = source(node)
    *batch, channels, depth, height, width = get_shape(x)
    output_depth, *output_sizes = get_shape(node)[-3:]
    if not all(isinstance(size, int) for size in (output_depth, *output_sizes)):
        return None
    batch_size, output_area = math.prod(batch), math.prod(output_sizes)
    if output_depth == output_area == 1:
        return editor(aten.mean.dim, x, [-3, -2, -1], True)
    x = editor.reshape(x, [batch_size, channels * depth, height, width])
    x = editor(aten.adaptive_avg_pool2d.default, x, output_sizes)
    x = editor.reshape(x, [batch_size, channels, depth, output_area])
    x = editor(aten.adaptive_avg_pool2d.default, x, [output_depth, output_area])
    return editor.reshape(x, get_shape(node))


@rewrite(aten.conv3d)
def decompose_conv3d(node: Node, editor: Editor) -> Node | None:
    """`conv3d` -> `conv2d` with depth in the batch axis, and the kernel's depth in the channels.

    With groups, it is instead the sum of one `conv2d` for each depth index of the kernel.
    """
    layer = Layer.from_node(node)
    if layer is None or len(get_shape(node)) != 5 or not has_static_shape(layer.input):
        return None
    window = {
        name: get_window_argument(node, name, 3) for name in ("stride", "padding", "dilation")
    }
    stride, padding, dilation = (values[0] for values in window.values())
    batch, channels, depth, height, width = get_shape(layer.input)
    _, output_channels, output_depth, *output_sizes = get_shape(node)
    offsets = [index * dilation for index in range(layer.weight.shape[2])]
    # Extra zeros at the end let each offset read whole groups of `stride` frames.
    trailing_padding = max(offsets[-1] + output_depth * stride - depth - padding, 0)
    x = editor.permute(layer.input, [0, 2, 1, 3, 4])
    if padding or trailing_padding:
        x = editor(aten.constant_pad_nd.default, x, [0] * 6 + [padding, trailing_padding], 0.0)
    frames = []
    for offset in offsets:
        groups = editor.narrow(x, 1, offset, offset + output_depth * stride)
        groups = editor.reshape(groups, [batch * output_depth, stride * channels, height, width])
        frames.append(editor.narrow(groups, 1, 0, channels))
    weights = layer.weight.unbind(2)
    if layer.groups == 1:
        frames, weights = [editor(aten.cat.default, frames, 1)], (torch.cat(weights, 1),)
    arguments, total = get_arguments(node), None
    for frame, weight in zip(frames, weights, strict=True):
        product = editor.copy_node(
            node,
            aten.conv2d.default,
            input=frame,
            weight=editor.constant(weight.clone(), arguments["weight"]),
            bias=None if total else arguments["bias"],
            **{name: values[1:] for name, values in window.items()},
        )
        total = editor(aten.add.Tensor, total, product) if total else product
    assert total is not None
    total = editor.reshape(total, [batch, output_depth, output_channels, *output_sizes])
    return editor.permute(total, [0, 2, 1, 3, 4])


RULES = (decompose_pool3d, decompose_adaptive_pool3d, decompose_conv3d)
