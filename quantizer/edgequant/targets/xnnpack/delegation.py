"""Expresses ops that XNNPACK's partitioner rejects in terms of ops that it accepts.

A rejected op splits the delegate, and its portable kernel often takes 10 to 100 times as many
instructions.
"""

import math

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from edgequant_annotators.arguments import get_arguments, get_shape
from edgequant_annotators.eligibility import MAX_SCALAR
from edgequant_annotators.op_categories import SOFTMAX_OPS

from ...graph.editor import Editor
from ...graph.masks import is_mask_value
from ...graph.nodes import (
    are_sizes_equal,
    count_elements,
    get_constant,
    get_dtype,
    get_scalar,
    get_sole_user,
    has_same_shape,
    is_float,
    is_op,
    source,
)
from ...graph.pass_manager import rewrite
from ...passes.decompose import indexing, statistics
from ...passes.decompose.tracing import decomposition
from ...passes.optimize.windows import get_window_argument

aten = torch.ops.aten

# XNNPACK slices by copying contiguous runs. For shorter ones, the portable kernel is faster.
MIN_RUN_LENGTH = 8


@rewrite(*SOFTMAX_OPS)
def move_softmax_axis_last(node: Node, editor: Editor) -> Node | None:
    """`softmax(x, axis)` -> `softmax(x.transpose(axis, -1), -1).transpose(axis, -1)`."""
    order = list(range(len(get_shape(node))))
    if len(order) < 2 or (axis := get_arguments(node)["dim"] % len(order)) == order[-1]:
        return None
    order[axis], order[-1] = order[-1], order[axis]
    probabilities = editor.copy_node(node, input=editor.permute(source(node), order), dim=-1)
    return editor.permute(probabilities, order)


@rewrite(aten.masked_fill)
def convert_masked_fill_to_add(node: Node, editor: Editor) -> Node | None:
    """`softmax(x.masked_fill(mask, v))` -> `softmax(x + zeros.masked_fill(mask, v))`.

    This applies to a mask that is constant or smaller than `x`. Unless `v` is so large that it
    absorbs any score, the masked scores are first multiplied by zero.
    """
    x, mask, value = get_arguments(node).values()
    value = get_scalar(value)
    if not is_op(get_sole_user(node), *SOFTMAX_OPS) or get_dtype(node) != torch.float32:
        return None
    if value is None or not (value < 0 and is_mask_value(value)):
        return None
    if get_constant(mask) is None and count_elements(mask) >= count_elements(node):
        return None
    if value > -MAX_SCALAR:
        is_visible = editor(aten.logical_not.default, mask)
        x = editor(
            aten.mul.Tensor, x, editor(aten._to_copy.default, is_visible, dtype=torch.float32)
        )
    zeros = editor(aten.zeros_like.default, mask, dtype=torch.float32)
    return editor(aten.add.Tensor, x, editor(aten.masked_fill.Scalar, zeros, mask, value))


@rewrite(aten.sum)
def convert_sum_to_mean(node: Node, editor: Editor) -> Node | None:
    """`sum(x)` -> `mean(x) * count`.

    Over a dynamic axis this applies only to a dividend, as in masked mean pooling. Any other such
    sum grows with the size, and calibration must see it as a sum.
    """
    x = source(node)
    if get_dtype(x) != torch.float32 or get_dtype(node) != torch.float32 or not get_shape(x):
        return None
    axes = statistics.get_reduction_axes(node)
    count = math.prod(get_shape(x)[axis] for axis in axes)
    user = get_sole_user(node)
    is_dividend = user is not None and is_op(user, aten.div) and user.args[0] is node
    if isinstance(count, int) and count > 0:
        factor: Node | int = count
    elif (
        is_dividend and not has_free_unbacked_symbols(x.meta["val"]) and not isinstance(count, int)
    ):
        device, sizes = node.meta["val"].device, [1] * len(get_shape(node))
        (size,) = editor.create_sizes([count])
        factor = editor(aten.full.default, sizes, size, dtype=torch.float32, device=device)
    else:
        return None
    mean = editor(aten.mean.dim, x, axes, get_arguments(node).get("keepdim", False))
    return editor(aten.mul.Tensor, mean, factor)


@rewrite(aten.pow)
def expand_small_power(node: Node, editor: Editor) -> Node | None:
    """`x ** c` -> squares and products for `c` of 2, 3 and 4, or a root for 0.5 and -0.5."""
    x, exponent = node.args[0], get_scalar(node.args[1])
    if not (isinstance(x, Node) and is_float(x) and has_same_shape(x, node)):
        return None
    is_delegated_square = type(node.args[1]) is int and exponent == 2
    if get_dtype(x) != get_dtype(node) or is_delegated_square:
        return None
    if exponent in (0.5, -0.5):
        return editor(aten.sqrt.default if exponent == 0.5 else aten.rsqrt.default, x)
    if exponent not in (2, 3, 4):
        return None
    square = editor(aten.pow.Tensor_Scalar, x, 2)
    if exponent == 2:
        return square
    return editor(aten.mul.Tensor, square, x if exponent == 3 else square)


@rewrite(aten.avg_pool2d)
def simplify_average_pool(node: Node, editor: Editor) -> Node | None:
    """Drop a `ceil_mode` that has no effect, and make padding that counts as zeros explicit."""
    arguments, x = get_arguments(node), source(node)
    if arguments["ceil_mode"]:
        floored = editor.copy_node(node, ceil_mode=False)
        return floored if are_sizes_equal(get_shape(floored), get_shape(node)) else None
    vertical, horizontal = get_window_argument(node, "padding")
    if not arguments["count_include_pad"] or not (vertical or horizontal):
        return None
    amounts = [horizontal, horizontal, vertical, vertical]
    padded = editor(aten.constant_pad_nd.default, x, amounts, 0.0)
    return editor.copy_node(node, input=padded, padding=[0, 0])


@decomposition(aten.slice, aten.slice_copy)
def decompose_stepped_slice(
    x: Tensor, axis: int, start: int | None, end: int | None, step: int
) -> Tensor | None:
    """`x[start::step]` -> one index of the new axis in a reshape to [..., count, step, ...]."""
    axis %= x.dim()
    start, end, _ = slice(start, end).indices(x.shape[axis])
    count = len(range(start, end, step))
    # The window of `count * step` elements must lie inside the tensor.
    offset = max(0, start + count * step - x.shape[axis])
    run_length = math.prod(x.shape[axis + 1 :])
    if step == 1 or count == 0 or offset > start or run_length < MIN_RUN_LENGTH:
        return None
    window = x.narrow(axis, start - offset, count * step)
    groups = window.reshape(-1, step, run_length)
    return groups.narrow(1, offset, 1).reshape(*x.shape[:axis], count, *x.shape[axis + 1 :])


RULES = (
    indexing.decompose_roll,
    indexing.decompose_border_padding,
    statistics.decompose_variance,
    statistics.decompose_vector_norm,
    move_softmax_axis_last,
    convert_masked_fill_to_add,
    convert_sum_to_mean,
    expand_small_power,
    simplify_average_pool,
    decompose_stepped_slice,
)
