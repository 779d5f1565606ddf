"""Which ops XNNPACK runs on integers, and in which formats."""

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from edgequant_annotators import (
    Condition,
    activation,
    convolution,
    elementwise,
    linear,
    movement,
    pooling,
)
from edgequant_annotators.arguments import get_arguments, get_shape, has_static_shape

from ...graph.layers import LAYERS, TRANSPOSED, is_depthwise
from ...graph.nodes import get_dtype, is_op, is_tensor, source
from ...graph.traversal import find_reachable
from ...passes.optimize.windows import get_window_argument
from ...scheme import INT8, INT8_DYNAMIC, INT8_WEIGHT, Format, Scheme

aten = torch.ops.aten

MAX_RANK = 6
INT4_GROUP_SIZE = 32


def _get_tensors(node: Node) -> list[Node]:
    return [tensor for tensor in (node, *node.all_input_nodes) if is_tensor(tensor)]


def _has_only_tensor_input(node: Node) -> bool:
    """Return whether no size or index argument is computed at run time."""
    return len(node.all_input_nodes) == 1


def _has_overlapping_windows(node: Node) -> bool:
    strides, sizes = (get_window_argument(node, name) for name in ("stride", "kernel_size"))
    return all(stride <= size for stride, size in zip(strides, sizes, strict=True))


def _doubles_size(node: Node) -> bool:
    doubled_sizes = tuple(2 * size for size in get_shape(source(node))[2:])
    return has_static_shape(node) and doubled_sizes == get_shape(node)[2:]


def is_zero_pad(node: Node) -> bool:
    """Return whether `node` only adds zeros, a fixed number on each side."""
    if not is_op(node, aten.constant_pad_nd) or get_arguments(node)["value"]:
        return False
    return all(isinstance(amount, int) and amount >= 0 for amount in get_arguments(node)["pad"])


has_supported_rank = Condition(
    lambda node: all(len(get_shape(tensor)) <= MAX_RANK for tensor in _get_tensors(node)),
    f"XNNPACK takes tensors of at most {MAX_RANK} axes",
)
has_supported_dtype = Condition(
    lambda node: get_dtype(node) != torch.float64, "XNNPACK does not run float64"
)
has_backed_sizes = Condition(
    lambda node: (
        is_op(node, aten.embedding)
        or not any(has_free_unbacked_symbols(tensor.meta["val"]) for tensor in _get_tensors(node))
    ),
    "XNNPACK does not take tensors whose size depends on the data",
)
has_static_sizes = Condition(
    lambda node: has_static_shape(source(node)) and _has_only_tensor_input(node),
    "XNNPACK needs its sizes at export time",
)
has_static_view_sizes = Condition(
    _has_only_tensor_input, "XNNPACK reshapes with at most one dynamic size"
)
has_unit_step = Condition(
    lambda node: get_arguments(node)["step"] == 1, "XNNPACK slices only with step 1"
)
has_dense_windows = Condition(
    _has_overlapping_windows, "XNNPACK pools only with a stride no larger than the window"
)
has_scale_factor_two = Condition(_doubles_size, "XNNPACK upsamples only by 2")
pads_with_zeros = Condition(is_zero_pad, "XNNPACK pads integers only with zeros")
keeps_dtype = Condition(
    lambda node: not get_arguments(node)["dtype"], "an integer reduction cannot change the dtype"
)
# The int8 mean corrupts the heap when a later call has a larger input than the first.
has_static_accumulator = Condition(
    lambda node: has_static_shape(source(node)),
    "XNNPACK's mean takes dynamic sizes only in float32",
)
is_unscaled_elu = Condition(
    lambda node: get_arguments(node)["scale"] == get_arguments(node)["input_scale"] == 1,
    "XNNPACK has no scaled elu",
)

_CLAMPS = (activation.relu, activation.hardtanh)
ANNOTATORS = (
    convolution.conv.then(*_CLAMPS),
    convolution.conv_transpose.then(*_CLAMPS),
    linear.linear.then(*_CLAMPS),
    linear.embedding,
    elementwise.add.then(activation.relu),
    elementwise.sub,
    elementwise.mul,
    movement.view.where(has_static_view_sizes),
    movement.permute,
    movement.narrow.where(has_static_sizes, has_unit_step),
    movement.split.where(has_static_sizes),
    movement.cat,
    movement.pad.where(pads_with_zeros),
    pooling.max_pool.where(has_dense_windows),
    pooling.mean.where(keeps_dtype, has_static_accumulator),
    pooling.nearest.where(has_scale_factor_two),
    *_CLAMPS,
    activation.elu.where(is_unscaled_elu),
    # XNNPACK makes a lookup table of each of these when both its sides are quantized.
    activation.sigmoid,
    activation.tanh,
    activation.hardswish,
    activation.gelu,
    activation.leaky_relu,
)


def _is_convolution(node: Node) -> bool:
    return is_op(node, *LAYERS) and not is_op(node, aten.linear)


_DYNAMIC_CONDITIONS = (
    Condition(
        lambda node: not (_is_convolution(node) and is_depthwise(node)),
        "XNNPACK has no dynamic convolution with one input channel in each group",
    ),
    Condition(
        lambda node: not is_op(node, *TRANSPOSED) or get_arguments(node)["groups"] == 1,
        "XNNPACK has no dynamic transposed convolution with groups",
    ),
    Condition(
        lambda node: (
            not _is_convolution(node)
            or all(len(get_shape(x)) == 4 for x in (node, get_arguments(node)["weight"]))
        ),
        "XNNPACK's dynamic convolutions are two-dimensional, on batches",
    ),
)
is_linear = Condition(lambda node: is_op(node, aten.linear), "only linears take 4-bit weights")


def _is_token_embedding(node: Node) -> bool:
    """Position embeddings are small, and their error is the same in every text."""
    if not is_op(node, aten.embedding):
        return False
    sources = find_reachable([get_arguments(node)["indices"]], lambda x: x.all_input_nodes)
    reads_input = any(x.op == "placeholder" for x in sources)
    return reads_input and not any(is_op(x, aten.arange, aten.cumsum) for x in sources)


is_linear_or_token_embedding = Condition(
    lambda node: is_op(node, aten.linear) or _is_token_embedding(node),
    "only linears and token embeddings take 4-bit weights",
)


def _require_input_multiple(size: int) -> Condition:
    return Condition(
        lambda node: get_shape(get_arguments(node)["weight"])[1] % size == 0,
        f"4-bit weights need an input size that divides by {size}",
    )


INT4_WEIGHT = Scheme(torch.int8, -8, 7, symmetric=True, per_channel=True)
INT4_GROUPS = Scheme(
    torch.int8, -8, 7, symmetric=True, per_channel=True, group_size=INT4_GROUP_SIZE
)
DYNAMIC = Format("int8-dynamic", INT8_DYNAMIC, INT8_WEIGHT, _DYNAMIC_CONDITIONS, data_free=True)
FORMATS = (
    Format("int8", INT8, INT8_WEIGHT),
    DYNAMIC,
    Format(
        "int4",
        INT8_DYNAMIC,
        INT4_GROUPS,
        (is_linear_or_token_embedding, _require_input_multiple(INT4_GROUP_SIZE)),
        "int8-dynamic",
    ),
    Format("a8w4", INT8, INT4_WEIGHT, (is_linear, _require_input_multiple(2)), "int8"),
)
