"""Reduces the spellings of each op to one, and removes ops that have no effect."""

import math

import torch
from torch.fx import Node

from edgequant_annotators.arguments import Argument, get_arguments, get_parameters, get_shape
from edgequant_annotators.op_categories import CLAMP_OPS, DROPOUT_OPS

from ...graph.editor import Editor
from ...graph.layers import CONVOLUTIONS, Layer
from ...graph.nodes import (
    get_clamp_bounds,
    get_constant,
    get_dtype,
    get_scalar,
    get_short_op_name,
    get_sole_user,
    has_same_shape,
    is_float,
    is_op,
    source,
)
from ...graph.pass_manager import rewrite

aten = torch.ops.aten


def bypass_op(node: Node) -> Node | None:
    """Return the input of an identity op, unless a model output would then be a model input."""
    is_output = any(user.op == "output" for user in node.users)
    return None if is_output and source(node).op != "call_function" else source(node)


@rewrite(aten._assert_tensor_metadata)
def drop_assertion(node: Node, editor: Editor) -> Node:
    """Remove the dtype assertion that export adds before a cast. It counts as a consumer."""
    node.graph.erase_node(node)
    return node


@rewrite(aten.detach)
def drop_detach(node: Node, editor: Editor) -> Node | None:
    """`detach(x)` -> `x`. Training omits this rule."""
    return bypass_op(node)


@rewrite(aten.alias, aten.contiguous, aten.clone, aten.lift_fresh_copy, *DROPOUT_OPS)
def drop_copy(node: Node, editor: Editor) -> Node | None:
    """`clone(x)` -> `x`, and the same for other copies and for inactive dropout."""
    arguments = get_arguments(node)
    if arguments.get("train") and arguments["p"]:
        return None
    if arguments.get("memory_format") == torch.channels_last:
        return None
    # These ops may depend on the strides that the copy produces.
    if any(is_op(user, aten.view, aten.as_strided, aten.view_as_complex) for user in node.users):
        return None
    return bypass_op(node)


@rewrite(aten.to, aten.type_as, aten._to_copy)
def drop_cast(node: Node, editor: Editor) -> Node | None:
    """`x.to(x.dtype)` -> `x`."""
    before, after = source(node).meta["val"], node.meta["val"]
    if (before.dtype, before.device) != (after.dtype, after.device):
        return None
    return None if get_arguments(node).get("memory_format") else bypass_op(node)


@rewrite(aten.relu6, aten.clamp, aten.clip, aten.clamp_min, aten.clamp_max)
def canonicalize_clamp(node: Node, editor: Editor) -> Node | None:
    """`clamp(x, low, high)` with scalar bounds -> `relu(x)` or `hardtanh(x, low, high)`."""
    x = source(node)
    if not is_float(x) or get_dtype(x) != get_dtype(node) or not has_same_shape(x, node):
        return None
    arguments = {"min": 0.0, "max": 6.0} if is_op(node, aten.relu6) else get_arguments(node)
    largest = torch.finfo(get_dtype(node)).max
    low = -largest if arguments.get("min") is None else get_scalar(arguments["min"])
    high = largest if arguments.get("max") is None else get_scalar(arguments["max"])
    if low is None or high is None or not low < high:
        return None
    if low == 0 and high >= largest:
        return editor(aten.relu.default, x)
    return editor(aten.hardtanh.default, x, max(low, -largest), min(high, largest))


@rewrite(aten.hardtanh)
def cast_hardtanh_bounds(node: Node, editor: Editor) -> Node | None:
    """`hardtanh(x, 0, 1)` -> `hardtanh(x, 0.0, 1.0)`.

    Export omits an upper bound that is the integer 1, and XNNPACK's lowering then fails.
    """
    bounds = get_clamp_bounds(node) or ()
    if not is_float(node) or not any(isinstance(bound, int) for bound in bounds):
        return None
    return editor(aten.hardtanh.default, source(node), *map(float, bounds))


@rewrite(aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.true_divide, aten.multiply)
def canonicalize_arithmetic(node: Node, editor: Editor) -> Node | None:
    """Give `add`, `sub`, `mul` and `div` two tensor operands of the result's dtype.

    A Python number becomes a constant, `add(x, y, alpha=a)` becomes `x + y * a`, `x / constant`
    becomes `x * (1 / constant)`, and the constant of a commutative op comes second.
    """
    arguments = get_arguments(node)
    left, right, alpha = arguments["input"], arguments["other"], arguments.get("alpha", 1)
    if not is_float(node) or arguments.get("rounding_mode") or not isinstance(alpha, int | float):
        return None
    op = _ARITHMETIC_OVERLOADS[get_short_op_name(node)]
    if is_op(node, aten.rsub):
        left, right = right, left
    if op is aten.div.Tensor and (reciprocal := _invert_constant(right, node, editor)) is not None:
        op, right = aten.mul.Tensor, reciprocal
    left, right = _convert_operand(left, node, editor), _convert_operand(right, node, editor)
    if left is None or right is None:
        return None
    if alpha != 1:
        right = editor(aten.mul.Tensor, right, alpha)
    is_commutative = op in (aten.add.Tensor, aten.mul.Tensor)
    if is_commutative and get_constant(left) is not None and get_constant(right) is None:
        left, right = right, left
    is_canonical = op is node.target and (left, right) == node.args and not node.kwargs
    return None if is_canonical else editor(op, left, right)


_ARITHMETIC_OVERLOADS = {
    "add": aten.add.Tensor,
    "sub": aten.sub.Tensor,
    "rsub": aten.sub.Tensor,
    "mul": aten.mul.Tensor,
    "multiply": aten.mul.Tensor,
    "div": aten.div.Tensor,
    "true_divide": aten.div.Tensor,
}


def _invert_constant(divisor: Argument, node: Node, editor: Editor) -> Node | float | None:
    if get_dtype(node) != torch.float32:
        return None
    if isinstance(divisor, int | float):
        return 1 / divisor if divisor else None
    value = get_constant(divisor)
    if value is None:
        return None
    reciprocal = 1 / value.float()
    return editor.constant(reciprocal, divisor) if reciprocal.isfinite().all() else None


def _convert_operand(operand: Argument, node: Node, editor: Editor) -> Node | None:
    """Return `operand` as a tensor with the dtype of `node`, or `None` if that needs a cast."""
    dtype, rank = get_dtype(node), len(get_shape(node))
    if isinstance(operand, int | float):
        # A float16 op uses a Python number in float32, which has a larger range.
        dtype_info = torch.finfo(dtype)
        is_normal = dtype_info.tiny <= abs(operand) <= dtype_info.max
        is_representable = is_normal or operand == 0 or math.isinf(operand)
        return editor.create_scalar(operand, node) if is_representable else None
    value = get_constant(operand)
    if value is not None and (value.dtype != dtype or value.dim() < rank):
        sizes = [1] * (rank - value.dim()) + list(value.shape)
        return editor.constant(value.to(dtype).reshape(sizes), operand)
    return operand if is_float(operand) and get_dtype(operand) == dtype else None


@rewrite(aten.add, aten.sub, aten.mul)
def drop_identity_arithmetic(node: Node, editor: Editor) -> Node | None:
    """`x + 0`, `x - 0` and `x * 1` -> `x`."""
    value = get_constant(node.args[1])
    if value is None or not is_float(node.args[0]):
        return None
    if get_dtype(source(node)) != get_dtype(node) or not has_same_shape(source(node), node):
        return None
    identity = 1 if is_op(node, aten.mul) else 0
    return bypass_op(node) if (value == identity).all() else None


@rewrite(aten.addmm, aten.mm, aten.matmul)
def convert_matmul_to_linear(node: Node, editor: Editor) -> Node | None:
    """`beta * b + alpha * (x @ W)` with a constant `W` -> `linear(x, alpha * W.T) + beta * b`."""
    arguments = get_arguments(node)
    x, matrix = node.args[1:3] if is_op(node, aten.addmm) else node.args[:2]
    value = get_constant(matrix)
    if value is None or value.dim() != 2 or not is_float(node):
        return None
    weight = editor.constant(value.T * arguments.get("alpha", 1), matrix)
    product = editor(aten.linear.default, x, weight)
    if not arguments.get("beta"):
        return product
    return editor(aten.add.Tensor, product, arguments["input"], alpha=arguments["beta"])


@rewrite(aten.convolution)
def canonicalize_convolution(node: Node, editor: Editor) -> Node | None:
    """`convolution` -> `conv2d`, `conv_transpose2d` or their 1-d and 3-d forms."""
    arguments, spatial_rank = get_arguments(node), len(get_shape(node)) - 2
    if arguments["transposed"]:
        packet = getattr(aten, f"conv_transpose{spatial_rank}d")
        op = packet.input if spatial_rank > 1 else packet.default
    else:
        op = getattr(aten, f"conv{spatial_rank}d").default
    return editor(op, *(arguments[name] for name in get_parameters(op)))


@rewrite(*CONVOLUTIONS)
def resolve_string_padding(node: Node, editor: Editor) -> Node | None:
    """`padding="same"` or `"valid"` -> numbers, with a separate pad if the two sides differ."""
    arguments = get_arguments(node)
    if not isinstance(arguments["padding"], str):
        return None
    kernel_sizes = get_shape(arguments["weight"])[2:]
    totals = [0] * len(kernel_sizes)
    if arguments["padding"] == "same":
        dilations = list(arguments["dilation"]) * (len(totals) // len(arguments["dilation"]))
        totals = [step * (size - 1) for step, size in zip(dilations, kernel_sizes, strict=True)]
    x, padding = arguments["input"], [total // 2 for total in totals]
    if any(total % 2 for total in totals):
        amounts = []
        for total in reversed(totals):
            amounts += [total // 2, total - total // 2]
        x, padding = editor(aten.constant_pad_nd.default, x, amounts, 0.0), [0] * len(totals)
    op = getattr(aten, get_short_op_name(node)).default
    return editor.copy_node(node, op, input=x, padding=padding)


@rewrite(aten.pad)
def canonicalize_pad(node: Node, editor: Editor) -> Node | None:
    """A constant `pad(x, amounts)` -> `constant_pad_nd(x, amounts)`, or `x` if all are 0."""
    arguments = get_arguments(node)
    if not any(arguments["pad"]):
        return bypass_op(node)
    if arguments["mode"] != "constant":
        return None
    fill_value = arguments["value"] or 0.0
    return editor(aten.constant_pad_nd.default, arguments["input"], arguments["pad"], fill_value)


@rewrite(aten.conv1d, aten.conv_transpose1d)
def convert_conv1d_to_conv2d(node: Node, editor: Editor) -> Node | None:
    """`conv1d(x)` -> `conv2d` on a tensor of height 1.

    Backends run it that way in any case, and have more formats for the 2-d op.
    """
    layer, arguments = Layer.from_node(node), get_arguments(node)
    if layer is None or isinstance(arguments["padding"], str):
        return None
    height_values = {"stride": 1, "dilation": 1, "padding": 0, "output_padding": 0}
    changes = {
        name: [height_value, arguments[name][0]]
        for name, height_value in height_values.items()
        if name in arguments
    }
    *batch, channels, length = get_shape(layer.input)
    x = editor.reshape(layer.input, [*(batch or [1]), channels, 1, length])
    weight = editor.constant(layer.weight.unsqueeze(2), arguments["weight"])
    op = aten.conv2d.default if is_op(node, aten.conv1d) else aten.conv_transpose2d.input
    convolution = editor.copy_node(node, op, input=x, weight=weight, **changes)
    return editor.reshape(convolution, get_shape(node))


@rewrite(*CLAMP_OPS)
def move_clamp_before_reshape(node: Node, editor: Editor) -> Node | None:
    """`relu(reshape(x))` -> `reshape(relu(x))`, so that the producer of `x` can fuse it."""
    reshape = source(node)
    if not (is_op(reshape, aten.reshape) and get_sole_user(reshape) and get_clamp_bounds(node)):
        return None
    return editor.copy_node(reshape, input=editor.copy_node(node, input=source(reshape)))


@rewrite(aten.adaptive_avg_pool2d, aten.adaptive_avg_pool1d)
def canonicalize_adaptive_pool(node: Node, editor: Editor) -> Node | None:
    """An adaptive pool -> `mean` for size 1, or `avg_pool2d` if its windows are equal."""
    rank = 2 if is_op(node, aten.adaptive_avg_pool2d) else 1
    input_sizes, output_sizes = get_shape(source(node))[-rank:], get_shape(node)[-rank:]
    if not all(isinstance(size, int) for size in output_sizes):
        return None
    if all(size == 1 for size in output_sizes):
        return editor(aten.mean.dim, source(node), list(range(-rank, 0)), True)
    if rank == 1 or not all(isinstance(size, int) for size in input_sizes):
        return None
    window, remainders = zip(*map(divmod, input_sizes, output_sizes, strict=True), strict=True)
    if any(remainders):
        return None
    return editor(aten.avg_pool2d.default, source(node), list(window), list(window))


@rewrite(aten.mean)
def canonicalize_mean(node: Node, editor: Editor) -> Node | None:
    """`mean(x)` -> `mean(x, all axes)`."""
    arguments, rank = get_arguments(node), len(get_shape(source(node)))
    if arguments.get("dim") or arguments["dtype"] or not rank:
        return None
    return editor(aten.mean.dim, source(node), list(range(rank)), arguments.get("keepdim", False))


RULES = (
    drop_assertion,
    drop_detach,
    drop_copy,
    drop_cast,
    cast_hardtanh_bounds,
    canonicalize_clamp,
    canonicalize_arithmetic,
    drop_identity_arithmetic,
    convert_matmul_to_linear,
    canonicalize_convolution,
    resolve_string_padding,
    canonicalize_pad,
    convert_conv1d_to_conv2d,
    move_clamp_before_reshape,
    canonicalize_adaptive_pool,
    canonicalize_mean,
)
