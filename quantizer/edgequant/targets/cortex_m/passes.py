"""Passes that express ops in the forms that the CMSIS-NN kernels take."""

import math

import torch
from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import get_arguments, get_shape, has_static_shape
from edgequant_annotators.op_categories import ADDITIVE_OPS

from ...errors import EdgequantError
from ...graph import qdq
from ...graph.editor import Editor, MatchFailure
from ...graph.nodes import (
    get_clamp_bounds,
    get_constant,
    has_same_shape,
    is_float,
    is_op,
    is_tensor,
    source,
)
from ...graph.pass_manager import rewrite
from ...graph.quantized_tensor import QuantizedTensor
from ...passes.decompose.statistics import get_reduction_axes
from ...passes.optimize.windows import get_window_argument
from .support import ARM_MARKS

aten = torch.ops.aten

MAX_SCALAR_REPEATS = 256


def reject_dynamic_inputs(module: GraphModule) -> None:
    """Raise an `EdgequantError` for an input with a dynamic shape: the kernels never resize."""
    for node in filter(is_tensor, module.graph.find_nodes(op="placeholder")):
        if not has_static_shape(node):
            raise EdgequantError(
                f"Cortex-M kernels have no dynamic shapes, and input {node.target!r} has one. "
                "Export the model with static shapes."
            )


def _require_static_float(node: Node) -> None:
    if not (is_float(node) and has_static_shape(node) and has_static_shape(source(node))):
        raise MatchFailure("not a float op on static shapes")


@rewrite(aten.mean)
def replace_mean_with_pool(node: Node, edit: Editor) -> Node | None:
    """A mean over consecutive axes becomes an average pool whose window covers them."""
    _require_static_float(node)
    x, axes = source(node), get_reduction_axes(node)
    shape = get_shape(x)
    if not axes or axes != list(range(axes[0], axes[-1] + 1)) or get_arguments(node)["dtype"]:
        return None
    if len(shape) == 4 and axes == [2, 3]:
        window = list(shape[2:])
    else:
        before, reduced, after = (
            shape[: axes[0]],
            shape[axes[0] : axes[-1] + 1],
            shape[axes[-1] + 1 :],
        )
        window = [math.prod(reduced), 1]
        x = edit.reshape(x, [1, math.prod(before), math.prod(reduced), math.prod(after)])
    return edit.reshape(edit(aten.avg_pool2d.default, x, window, window), get_shape(node))


@rewrite(aten.constant_pad_nd)
def replace_negative_padding_with_slice(node: Node, edit: Editor) -> Node | None:
    """`pad(x, (-a, -b))` becomes `x[a:-b]`: the C++ kernel crashes on a negative amount."""
    _require_static_float(node)
    x, amounts = source(node), get_arguments(node)["pad"]
    if min(amounts, default=0) >= 0:
        return None
    for axis_from_end, (before, after) in enumerate(
        zip(amounts[::2], amounts[1::2], strict=True), 1
    ):
        start, end = max(-before, 0), get_shape(x)[-axis_from_end] + min(after, 0)
        if start >= end:
            return None
        x = edit.narrow(x, -axis_from_end, start, end)
    positive_amounts = [max(amount, 0) for amount in amounts]
    return edit.copy_node(node, input=x, pad=positive_amounts) if any(positive_amounts) else x


@rewrite(aten.avg_pool2d)
def separate_average_pool_padding(node: Node, edit: Editor) -> Node | None:
    """`avg_pool(x, padding=p)` becomes `avg_pool(pad(x, p))` where the padding counts.

    Lowering does the same, but gives the pad kernel wrong amounts for an image of one row.
    """
    _require_static_float(node)
    arguments = get_arguments(node)
    rows, columns = get_window_argument(node, "padding")
    if not (rows or columns) or not arguments["count_include_pad"]:
        return None
    padded = edit(aten.constant_pad_nd.default, source(node), [columns, columns, rows, rows], 0.0)
    pooled = edit.copy_node(node, input=padded, padding=[0, 0])
    # With `ceil_mode`, a last window that starts in the padding would be new.
    return pooled if has_same_shape(pooled, node) else None


@rewrite(aten.max_pool2d)
def replace_ceil_mode_with_border(node: Node, edit: Editor) -> Node | None:
    """`max_pool(x, ceil_mode=True)` becomes a pool over `x` with its last row and column repeated.

    A window that overhangs `x` contains that row or column already, so its maximum is unchanged.
    """
    _require_static_float(node)
    if not get_arguments(node)["ceil_mode"] or get_window_argument(node, "dilation") != [1, 1]:
        return None
    x = source(node)
    for axis in (-2, -1):
        size, stride, padding = (
            get_window_argument(node, name)[axis] for name in ("kernel_size", "stride", "padding")
        )
        length = get_shape(x)[axis]
        overhang = (get_shape(node)[axis] - 1) * stride + size - length - 2 * padding
        if overhang > 0:
            border = edit.narrow(x, axis, length - 1, length)
            x = edit(aten.cat.default, [x, *[border] * overhang], axis)
    return edit.copy_node(node, input=x, ceil_mode=False)


@rewrite(aten.conv_transpose2d)
def replace_output_padding_with_slice(node: Node, edit: Editor) -> Node | None:
    """`conv_transpose(x, output_padding=p)` becomes a slice of `conv_transpose(pad(x))`.

    One more row of zeros adds `stride > p` rows to the output, and changes none before them.
    """
    _require_static_float(node)
    rows, columns = get_window_argument(node, "output_padding")
    if not (rows or columns) or get_window_argument(node, "dilation") != [1, 1]:
        return None
    amounts = [0, min(columns, 1), 0, min(rows, 1)]
    padded = edit(aten.constant_pad_nd.default, source(node), amounts, 0.0)
    result = edit.copy_node(node, input=padded, output_padding=[0, 0])
    for axis in (-2, -1):
        result = edit.narrow(result, axis, 0, get_shape(node)[axis])
    return result


@rewrite(qdq.QUANTIZE)
def express_broadcast_as_channels(node: Node, edit: Editor) -> Node | None:
    """`op(x, y)` with a broadcast operand becomes `op` on `[rows, n, 1, 1]` and `[1, n, 1, 1]`.

    That is the only broadcast that the kernels take without a channels-last dim order. The axes
    along which the operand repeats are moved to the front. For an image and a value per channel,
    that transpose cancels the one that lowering adds after a convolution.
    """
    clamp = source(node) if get_clamp_bounds(source(node)) else None
    op = source(clamp or node)
    if not (is_op(node, qdq.QUANTIZE) and is_op(op, *ADDITIVE_OPS, aten.mul)):
        return None
    if not all(is_op(operand, qdq.DEQUANTIZE) for operand in op.args) or not _is_quantized(op):
        return None
    shape = get_shape(op)
    small = min(op.all_input_nodes, key=lambda operand: math.prod(get_shape(operand)))
    row_length = math.prod(get_shape(small))
    if all(has_same_shape(x, op) for x in op.all_input_nodes):
        return None
    if get_shape(small) == (1, row_length, 1, 1) and shape[1:] == (row_length, 1, 1):
        return None

    editor = edit.beside(op)
    if row_length == 1 and qdq.is_quantized_constant(small):
        # The kernel is called once for each row, so a scalar is repeated to make the rows long.
        row_length = max(n for n in range(1, MAX_SCALAR_REPEATS + 1) if math.prod(shape) % n == 0)
    small_shape = (1,) * (len(shape) - len(get_shape(small))) + get_shape(small)
    order = sorted(range(len(shape)), key=lambda axis: small_shape[axis] > 1)
    operands = []
    for operand in op.args:
        assert isinstance(operand, Node)
        tensor = QuantizedTensor(editor, editor.copy_node(operand))
        if operand is not small:
            tensor = tensor.permute_axes(order)
        elif math.prod(tensor.shape) < row_length:
            values = editor.constant(qdq.evaluate_constant(small).flatten().repeat(row_length))
            tensor = QuantizedTensor(editor, qdq.insert_qdq_pair(editor, values, tensor.grid))
        operands.append(
            tensor.reshape_to([math.prod(tensor.shape) // row_length, row_length, 1, 1])
        )
    result = editor.copy_node(op, input=operands[0].node, other=operands[1].node)
    if clamp:
        result = editor.copy_node(clamp, input=result)
    rows = QuantizedTensor(editor, qdq.insert_qdq_pair(editor, result, qdq.Grid.of(node)))
    inverse_order = [order.index(axis) for axis in range(len(shape))]
    return rows.reshape_to([shape[axis] for axis in order]).permute_axes(inverse_order).codes


@rewrite(aten.linear, aten.silu, aten.hardswish, aten.hardsigmoid)
def decompose_float_op_without_kernel(node: Node, edit: Editor) -> Node | None:
    """A float `linear`, `silu`, `hardswish` or `hardsigmoid` becomes its definition.

    Lowering keeps these ops whole for CMSIS-NN, and the portable kernels lack them.
    """
    if _is_quantized(node):
        return None
    x = source(node)
    if is_op(node, aten.linear):
        arguments = get_arguments(node)
        weight = get_constant(arguments["weight"])
        if weight is None:
            transposed = edit(aten.t_copy.default, arguments["weight"])
        else:
            transposed = edit.constant(weight.t(), arguments["weight"])
        product = edit(aten.matmul.default, x, transposed)
        return edit(aten.add.Tensor, product, arguments["bias"]) if arguments["bias"] else product
    if is_op(node, aten.silu):
        return edit(aten.mul.Tensor, x, edit(aten.sigmoid.default, x))
    shifted = edit(aten.hardtanh.default, edit(aten.add.Tensor, x, 3.0), 0.0, 6.0)
    gate = edit(aten.mul.Tensor, shifted, 1 / 6)
    return edit(aten.mul.Tensor, x, gate) if is_op(node, aten.hardswish) else gate


def _is_quantized(node: Node) -> bool:
    return ARM_MARKS.keys() <= set(node.meta.get("custom", ()))


REWRITES = (
    replace_mean_with_pool,
    replace_negative_padding_with_slice,
    separate_average_pool_padding,
    replace_ceil_mode_with_border,
    replace_output_padding_with_slice,
)
