"""Which ops each Arm accelerator runs, and in which formats."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch.fx import Node

from edgequant_annotators import (
    Annotator,
    Condition,
    activation,
    convolution,
    elementwise,
    linear,
    movement,
    pooling,
)
from edgequant_annotators.arguments import get_arguments, get_shape, has_static_shape, to_list
from edgequant_annotators.op_categories import ADDITIVE_OPS, LAYOUT_OPS

from ...graph.layers import CONVOLUTIONS, LAYERS, get_channel_axis, is_depthwise
from ...graph.nodes import (
    are_sizes_equal,
    get_constant,
    get_consumers,
    get_dtype,
    is_op,
    is_tensor,
    source,
)
from ...passes.decompose.statistics import get_reduction_axes
from ...passes.optimize.windows import MAX_STRIDE, get_window_argument
from ...scheme import INT8, INT8_WEIGHT, INT16, Format, Scheme
from ..cortex_m import support as cortex_m

if TYPE_CHECKING:
    from executorch.backends.arm.tosa import TosaSpecification

aten = torch.ops.aten

MAX_RANK = 6
# Limits of Ethos-U.
MAX_AXIS_LENGTH = 2**16
# Limits of Ethos-U55 and U65.
MAX_KERNEL_WIDTH = 64
MAX_KERNEL_AREA = 4096
MAX_POOL_WIDTH = 256
MAX_PADDED_AVERAGE_SIZE = 8
MAX_UNFOLD_WINDOWS = 16

INT6_WEIGHT = Scheme(torch.int8, -31, 31, symmetric=True, per_channel=True)
INT4_WEIGHT = Scheme(torch.int8, -7, 7, symmetric=True, per_channel=True)


# Every TOSA backend.


def _get_tensors(node: Node) -> list[Node]:
    return [x for x in (node, *node.all_input_nodes) if is_tensor(x)]


def _has_supported_dtypes(node: Node) -> bool:
    return all(get_dtype(x) not in (torch.float64, torch.bfloat16) for x in _get_tensors(node))


def _has_integer_indices(node: Node) -> bool:
    return all(get_dtype(x) != torch.bool for x in to_list(get_arguments(node).get("indices")))


def _is_strided_or_dilated(node: Node) -> bool:
    strides, dilations = get_window_argument(node, "stride"), get_window_argument(node, "dilation")
    return all(1 in pair for pair in zip(strides, dilations, strict=True))


CONDITIONS = (
    Condition(
        lambda node: all(len(get_shape(x)) <= MAX_RANK for x in _get_tensors(node)),
        f"TOSA takes tensors of at most {MAX_RANK} axes",
    ),
    Condition(_has_supported_dtypes, "the Arm partitioner takes neither float64 nor bfloat16"),
)

_INTEGER_INDICES = Condition(_has_integer_indices, "TOSA cannot index by a boolean mask")
_CLAMPS = (activation.relu, activation.hardtanh)
_CONV = convolution.conv.then(*_CLAMPS)
_CONV_TRANSPOSE = convolution.conv_transpose.then(*_CLAMPS).where(
    Condition(
        lambda node: get_window_argument(node, "dilation") == [1, 1],
        "TOSA has no dilated transposed convolution",
    )
)
_SUM = pooling.total.where(
    Condition(
        lambda node: get_dtype(node) == get_dtype(source(node)),
        "an integer reduction cannot change the dtype",
    )
)
_MAX_POOL = pooling.max_pool.where(
    Condition(_is_strided_or_dilated, "the Arm backend dilates a max pool only with stride 1")
)
_AVERAGE_POOL = pooling.avg_pool.where(
    Condition(
        lambda node: is_op(node, aten.avg_pool2d) and not get_arguments(node)["divisor_override"],
        "the Arm backend averages only over windows of one known size",
    )
)
_LOOKUP_TABLES = (
    *(activation.sigmoid, activation.tanh, activation.hardsigmoid, activation.hardswish),
    *(activation.gelu, activation.silu, activation.elu, activation.leaky_relu),
    activation.softplus,
    activation.function.where(
        Condition(
            lambda node: len(node.all_input_nodes) == 1,
            "a lookup table holds a function of one tensor",
        )
    ),
)
_COMMON_ANNOTATORS = (
    linear.linear.then(*_CLAMPS),
    linear.bmm,
    *(elementwise.add, elementwise.sub, elementwise.mul, elementwise.extremum),
    *(elementwise.absolute, elementwise.negate),
    *(movement.view, movement.permute, movement.narrow, movement.split, movement.cat),
    *(movement.pad, movement.shuffle, movement.copy, movement.repeat),
    pooling.peak,
    *_CLAMPS,
    *_LOOKUP_TABLES,
)
ANNOTATORS = (
    *_COMMON_ANNOTATORS,
    *(_CONV, convolution.conv3d.then(*_CLAMPS), _CONV_TRANSPOSE),
    *(_SUM, _MAX_POOL, _AVERAGE_POOL, pooling.nearest, pooling.bilinear),
    *(elementwise.where, elementwise.compare),
    *(movement.flip, movement.windows, movement.gather, movement.lookup),
    movement.pick.where(_INTEGER_INDICES),
    movement.put.where(
        _INTEGER_INDICES,
        Condition(lambda node: not get_arguments(node)["accumulate"], "TOSA's scatter cannot add"),
    ),
)


# Every Ethos-U.


def _has_supported_depth(node: Node) -> bool:
    if is_op(node, *LAYERS):
        depth = get_shape(source(node))[get_channel_axis(node)]
    elif is_op(node, aten.bmm, aten.mm):
        depth = get_shape(source(node))[-1]
    else:
        return True
    return not isinstance(depth, int) or depth <= MAX_AXIS_LENGTH


ETHOS_U_CONDITIONS = (
    Condition(_has_supported_depth, f"Vela takes at most {MAX_AXIS_LENGTH} input channels"),
)


# Ethos-U55 and U65.


def get_kernel_size(node: Node) -> list[int]:
    """Return the height and the width of the window of a convolution or a pool."""
    weight = get_arguments(node).get("weight")
    return list(get_shape(weight)[2:]) if weight else get_window_argument(node, "kernel_size")


def _create_u55_condition(predicate: Callable[[Node], bool], limit: str) -> Condition:
    return Condition(predicate, f"Ethos-U55 and U65 {limit}")


def _has_small_kernel(node: Node) -> bool:
    kernel_size = get_kernel_size(node)
    return kernel_size[-1] <= MAX_KERNEL_WIDTH and math.prod(kernel_size) <= MAX_KERNEL_AREA


def _has_small_pool_window(node: Node) -> bool:
    kernel_size = get_kernel_size(node)
    return kernel_size[-1] <= MAX_POOL_WIDTH and math.prod(kernel_size) <= MAX_AXIS_LENGTH


def has_small_stride(node: Node) -> bool:
    return max(get_window_argument(node, "stride")) <= MAX_STRIDE


def _is_unpadded_and_undilated(node: Node) -> bool:
    is_padded = any(get_window_argument(node, "padding"))
    return not is_padded and get_window_argument(node, "dilation") == [1, 1]


def _has_short_axes(node: Node) -> bool:
    is_dense_convolution = is_op(node, *CONVOLUTIONS) and not is_depthwise(node)
    sizes = [size for size in get_shape(source(node))[1:] if isinstance(size, int)]
    return is_dense_convolution or max(sizes, default=0) <= MAX_AXIS_LENGTH


def has_u55_max_pool_stride(node: Node) -> bool:
    is_tiling = get_window_argument(node, "stride") == get_kernel_size(node)
    is_floored = not get_arguments(node)["ceil_mode"]
    return has_small_stride(node) or (is_tiling and is_floored and _is_unpadded_and_undilated(node))


def _has_u55_transposed_stride(node: Node) -> bool:
    """Both strides are 1 or both are 2, where an axis of size 1 may have either."""
    (height, width), kernel_size = get_shape(source(node))[-2:], get_kernel_size(node)
    match get_window_argument(node, "stride"):
        case [1, 1] | [2, 2]:
            return True
        case [1, 2]:
            return bool(height == kernel_size[0] == 1)
        case [2, 1]:
            return bool(width == kernel_size[-1] == 1)
    return False


def _has_u55_average_padding(node: Node) -> bool:
    arguments = get_arguments(node)
    is_padded = any(get_window_argument(node, "padding")) or arguments["ceil_mode"]
    is_small = max(get_kernel_size(node)) <= MAX_PADDED_AVERAGE_SIZE
    return arguments["count_include_pad"] or is_small or not is_padded


def _is_small_sum(node: Node) -> bool:
    """Vela views each reduction as three axes: before, along and after the reduced one."""
    shape = get_shape(source(node))
    if not has_static_shape(source(node)):
        return False
    return all(
        max(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])) <= MAX_AXIS_LENGTH
        for axis in get_reduction_axes(node)
    )


def _is_power_of_two_upsampling(node: Node) -> bool:
    batch_size, _, height, width = get_shape(source(node))
    if not has_static_shape(node) or batch_size != 1:
        return False
    return get_shape(node)[2:] in [(factor * height, factor * width) for factor in (2, 4, 8)]


def _flips_channels_or_rows(node: Node) -> bool:
    axes = [axis % 4 for axis in get_arguments(node)["dims"]]
    return len(get_shape(node)) == 4 and axes in ([1], [2])


def _has_few_windows(node: Node) -> bool:
    axis = get_arguments(node)["dimension"] % len(get_shape(source(node)))
    return bool(get_shape(node)[axis] <= MAX_UNFOLD_WINDOWS)


def _has_one_constant_index(node: Node) -> bool:
    arguments = get_arguments(node)
    indices = [get_constant(x) for x in to_list(arguments.get("indices", arguments.get("index")))]
    return len(indices) == 1 and indices[0] is not None and indices[0].dim() == 1


_SMALL_KERNEL = _create_u55_condition(
    _has_small_kernel,
    f"take kernels at most {MAX_KERNEL_WIDTH} wide, with at most {MAX_KERNEL_AREA} elements",
)
_SHORT_AXES = _create_u55_condition(_has_short_axes, f"take axes of at most {MAX_AXIS_LENGTH}")
_SMALL_POOL_WINDOW = _create_u55_condition(
    _has_small_pool_window, f"pool over windows at most {MAX_POOL_WIDTH} wide"
)
# The ops with a sliding window, and the NPU's limits on each.
_U55_WINDOW_LIMITS: dict[Annotator, tuple[Condition, ...]] = {
    _CONV: (
        _SHORT_AXES,
        _SMALL_KERNEL,
        _create_u55_condition(has_small_stride, "convolve with a stride of at most 3"),
    ),
    _CONV_TRANSPOSE: (
        _SHORT_AXES,
        _SMALL_KERNEL,
        _create_u55_condition(
            lambda node: get_kernel_size(node)[0] <= MAX_KERNEL_WIDTH,
            f"take transposed kernels at most {MAX_KERNEL_WIDTH} high",
        ),
        _create_u55_condition(_has_u55_transposed_stride, "upsample only by 2"),
    ),
    _MAX_POOL: (
        _SHORT_AXES,
        _SMALL_POOL_WINDOW,
        _create_u55_condition(
            has_u55_max_pool_stride, "take a stride over 3 only where it equals the window"
        ),
    ),
    _AVERAGE_POOL: (
        _SHORT_AXES,
        _SMALL_POOL_WINDOW,
        _create_u55_condition(has_small_stride, "average with a stride of at most 3"),
        _create_u55_condition(
            lambda node: are_sizes_equal(get_shape(node)[:-3], [1]), "average one image at a time"
        ),
        _create_u55_condition(
            _has_u55_average_padding,
            f"exclude padding from an average only for windows up to {MAX_PADDED_AVERAGE_SIZE}",
        ),
    ),
}
_U55_OTHER_ANNOTATORS = (
    *_COMMON_ANNOTATORS,
    _SUM.where(
        _create_u55_condition(
            _is_small_sum, f"sum over at most {MAX_AXIS_LENGTH} rows, values and columns"
        )
    ),
    pooling.nearest.where(
        _create_u55_condition(_is_power_of_two_upsampling, "upsample one image, by 2, 4 or 8")
    ),
    movement.flip.where(
        _create_u55_condition(
            _flips_channels_or_rows, "flip only the channels or the rows of an image"
        )
    ),
    movement.windows.where(
        _create_u55_condition(_has_few_windows, f"unfold at most {MAX_UNFOLD_WINDOWS} windows")
    ),
    movement.pick.where(
        _INTEGER_INDICES,
        _create_u55_condition(_has_one_constant_index, "index only by one constant vector"),
    ),
    linear.embedding,
)


def needs_cpu_kernel(node: Node) -> bool:
    """Return whether `node` is a convolution or a pool beyond the limits of Ethos-U55 and U65."""
    for annotator, limits in _U55_WINDOW_LIMITS.items():
        if is_op(node, *annotator.ops) and not is_op(node, aten.adaptive_avg_pool2d):
            return not all(limit.predicate(node) for limit in limits)
    return False


def _allow_cpu_kernel(limit: Condition) -> Condition:
    return Condition(
        lambda node: limit.predicate(node) or cortex_m.has_window_kernel(node),
        f"{limit.reason}, and CMSIS-NN has no kernel for it",
    )


def get_u55_annotators(*, has_cpu_kernels: bool) -> list[Annotator]:
    """Return the annotators of Ethos-U55 and U65.

    Args:
        has_cpu_kernels: Whether to quantize convolutions and pools beyond the NPU's limits too,
            for CMSIS-NN.
    """
    annotators = list(_U55_OTHER_ANNOTATORS)
    for annotator, limits in _U55_WINDOW_LIMITS.items():
        conditions = map(_allow_cpu_kernel, limits) if has_cpu_kernels else limits
        annotators.append(annotator.where(*conditions))
    return annotators


# Formats and capabilities.

_INT32_ARITHMETIC_OPS = (*ADDITIVE_OPS, aten.mul, aten.sum)


def is_interpolated(node: Node) -> bool:
    """Return whether an int16 op is an interpolated lookup table. `rsqrt` has an exact lowering."""
    is_table = any(is_op(node, *table.ops) for table in _LOOKUP_TABLES)
    return is_table and not is_op(node, aten.rsqrt)


def can_widen_output(node: Node) -> bool:
    """Return whether an int8 op can write int16.

    Every product and sum ends in a rescale, which can write either width. But lowering assumes
    until late that a layer's output has the dtype of its input, and only consumers that compute in
    int32 tolerate that.
    """
    if not is_op(node, *LAYERS):
        return is_op(node, *_INT32_ARITHMETIC_OPS, aten.bmm)
    return all(is_op(x, *_INT32_ARITHMETIC_OPS) for x in _iterate_consumers_past_views(node))


def can_widen_output_on_u55(node: Node) -> bool:
    return can_widen_output(node) and not needs_cpu_kernel(node)


def _iterate_consumers_past_views(node: Node) -> Iterator[Node]:
    for consumer in get_consumers(node):
        if is_op(consumer, *LAYOUT_OPS, aten.slice_copy):
            yield from _iterate_consumers_past_views(consumer)
        else:
            yield consumer


def get_formats(profile: TosaSpecification, *, compresses_weights: bool) -> list[Format]:
    """Return the presets that a TOSA profile and its extensions allow, the default first.

    Args:
        profile: The TOSA profile.
        compresses_weights: Whether the compiler entropy-codes weights, as Vela does. Weights that
            use only 6 bits of their int8 then take about a quarter less memory.
    """
    int16_conditions = [
        Condition(
            lambda node: not is_op(node, aten.cumsum), "the Arm backend lowers cumsum only in int8"
        )
    ]
    if profile.is_U55_subset:
        int16_conditions += [
            _create_u55_condition(
                lambda node: not is_op(node, aten.bmm, aten.mm),
                "multiply two computed matrices only in int8",
            ),
            Condition(
                lambda node: not needs_cpu_kernel(node),
                "it is beyond the NPU's limits, and CMSIS-NN runs it only in int8",
            ),
        ]
    formats = [Format("int8", INT8, INT8_WEIGHT)]
    if profile.support_extension("int16"):
        conditions = tuple(int16_conditions)
        formats.append(
            Format("a16w8", INT16, INT8_WEIGHT, fallback="int8", requires_of_all=conditions)
        )
    if compresses_weights:
        name_by_base = {"int8": "a8w6", "a16w8": "a16w6", "float": "float"}
        formats += [
            replace(
                x, name=name_by_base[x.name], weight=INT6_WEIGHT, fallback=name_by_base[x.fallback]
            )
            for x in formats
        ]
    if profile.support_extension("int4"):
        formats.append(Format("a8w4", INT8, INT4_WEIGHT))
    return formats
