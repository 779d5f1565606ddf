"""Which ops have a CMSIS-NN kernel. The conditions follow ExecuTorch's C++ kernels."""

from math import inf

import torch
from torch.fx import Node

from edgequant_annotators import (
    Activation,
    Annotator,
    Condition,
    activation,
    convolution,
    elementwise,
    linear,
    movement,
    mover,
    pooling,
    unary,
)
from edgequant_annotators.arguments import get_arguments, get_shape, has_static_shape

from ...graph.nodes import get_dtype, has_same_shape, is_op, is_tensor, source
from ...passes.decompose.statistics import get_reduction_axes
from ...passes.optimize.windows import get_window_argument

aten = torch.ops.aten

MAX_RANK = 4
# The Cortex-M passes and the Arm partitioners take only ops with this `meta["custom"]` for integer.
ARM_MARKS = {"_arm_annotation_info": {"quantized": True}}


def _has_static_shapes(node: Node) -> bool:
    return all(has_static_shape(x) for x in (node, *node.all_input_nodes) if is_tensor(x))


def _is_plain_transposed(node: Node) -> bool:
    arguments = get_arguments(node)
    is_dilated = get_window_argument(node, "dilation") != [1, 1]
    return arguments["groups"] == 1 and not any(arguments["output_padding"]) and not is_dilated


def _is_plain_max_pool(node: Node) -> bool:
    is_dilated = get_window_argument(node, "dilation") != [1, 1]
    return not is_dilated and not get_arguments(node)["ceil_mode"]


def _is_supported_average_pool(node: Node) -> bool:
    """Lowering counts padding by inserting a pad, which its kernel misreads on such images."""
    arguments, (_, channel_count, height, width) = get_arguments(node), get_shape(source(node))
    counts_padding = arguments["count_include_pad"] and any(get_window_argument(node, "padding"))
    return not counts_padding or not (height == 1 or width == channel_count == 1)


def _is_supported_padding(node: Node) -> bool:
    """The kernel guesses a tensor's layout from its axes of size 1, so those cannot be padded."""
    shape, amounts = get_shape(source(node)), get_arguments(node)["pad"]
    if (
        not is_op(node, aten.constant_pad_nd)
        or len(shape) > MAX_RANK
        or min(amounts, default=0) < 0
    ):
        return False
    padded_sizes = [shape[-1 - index // 2] for index, amount in enumerate(amounts) if amount]
    return 1 not in padded_sizes


def _has_one_full_operand(node: Node) -> bool:
    return any(has_same_shape(operand, node) for operand in node.all_input_nodes)


def _is_native_broadcast(node: Node) -> bool:
    """Return whether the shapes are equal, or a channels-last image meets a `[1, C, 1, 1]`."""
    shape = get_shape(node)
    if all(has_same_shape(operand, node) for operand in node.all_input_nodes):
        return True
    return len(shape) == 4 and all(
        is_channels_last(operand) and get_shape(operand) in (shape, (1, shape[1], 1, 1))
        for operand in node.all_input_nodes
    )


def is_channels_last(node: Node) -> bool:
    return bool(node.meta["val"].is_contiguous(memory_format=torch.channels_last))


CONDITIONS = (
    Condition(
        lambda node: get_dtype(node) == torch.float32, "Cortex-M kernels take float32 models"
    ),
    Condition(_has_static_shapes, "Cortex-M kernels take static shapes"),
)

_IMAGES = Condition(lambda node: len(get_shape(node)) == 4, "CMSIS-NN takes batches of images")
_CLAMPS = (activation.relu, activation.hardtanh)
_WINDOW_ANNOTATORS = (
    convolution.conv.then(*_CLAMPS).where(_IMAGES),
    convolution.conv_transpose.then(*_CLAMPS).where(
        _IMAGES,
        Condition(
            _is_plain_transposed, "CMSIS-NN has no transposed convolution with groups or dilation"
        ),
    ),
    pooling.max_pool.where(
        _IMAGES, Condition(_is_plain_max_pool, "CMSIS-NN has no dilated max pool")
    ),
    mover(aten.avg_pool2d).where(
        _IMAGES,
        Condition(
            lambda node: not get_arguments(node)["divisor_override"],
            "CMSIS-NN has no divisor_override",
        ),
        Condition(_is_supported_average_pool, "CMSIS-NN cannot pad an image of one row"),
    ),
)
_ARITHMETIC_ANNOTATORS = (
    elementwise.add.then(*_CLAMPS),
    elementwise.sub.then(*_CLAMPS),
    elementwise.mul,
)
_OTHER_ANNOTATORS = (
    linear.linear.then(*_CLAMPS),
    linear.bmm.where(
        Condition(lambda node: is_op(node, aten.bmm), "CMSIS-NN multiplies batches of matrices")
    ),
    *(movement.view, movement.permute, movement.narrow, movement.cat),
    movement.pad.where(
        Condition(
            _is_supported_padding,
            f"CMSIS-NN pads with a constant, at most {MAX_RANK} axes, and no axis of size 1",
        )
    ),
    *_CLAMPS,
    *(activation.sigmoid, activation.tanh, activation.gelu, activation.hardswish),
    unary(aten.silu, within=(-12, inf)),
    unary(aten.log, aten.log2, aten.log10, aten.log1p, aten.sqrt, aten.rsqrt),
    Annotator(aten.softmax, input=Activation, output=Activation(fixed=(0.0, 255 / 256))).where(
        Condition(
            lambda node: get_reduction_axes(node) == [len(get_shape(node)) - 1],
            "CMSIS-NN takes a softmax only along the last axis",
        )
    ),
)


def get_annotators(*, explicit_layout: bool) -> list[Annotator]:
    """Return the annotators for one of the two layout modes of ExecuTorch's pass manager.

    Args:
        explicit_layout: Whether lowering inserts transposes around convolutions and pools. If not,
            their tensors must be channels-last.
    """
    if explicit_layout:
        broadcast = Condition(_has_one_full_operand, "CMSIS-NN broadcasts only one operand")
        window_annotators = list(_WINDOW_ANNOTATORS)
    else:
        broadcast = Condition(_is_native_broadcast, "CMSIS-NN broadcasts only an image's channels")
        layout = Condition(is_channels_last, "CMSIS-NN takes channels-last images")
        window_annotators = [annotator.where(layout) for annotator in _WINDOW_ANNOTATORS]
    arithmetic_annotators = [annotator.where(broadcast) for annotator in _ARITHMETIC_ANNOTATORS]
    return [*window_annotators, *arithmetic_annotators, *_OTHER_ANNOTATORS]


def has_window_kernel(node: Node) -> bool:
    """Return whether `node` is a convolution or a pool that CMSIS-NN can run."""
    return any(
        is_op(node, *annotator.ops)
        and all(condition.predicate(node) for condition in (*CONDITIONS, *annotator.conditions))
        for annotator in _WINDOW_ANNOTATORS
    )
