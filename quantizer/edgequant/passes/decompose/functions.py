"""Elementwise ops in terms of the few that an integer accelerator has.

An int16 lookup table has 512 segments, too few near a pole. `rsqrt` is the exception, because its
input is first normalized by a shift, so steep functions are written in terms of it.
"""

import math

import torch
from torch import Tensor
from torch.fx import Node

from edgequant_annotators.arguments import get_arguments, get_shape
from edgequant_annotators.op_categories import COMPARISON_OPS

from ...graph.editor import Editor
from ...graph.masks import MAX_MASK_VALUE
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
from .tracing import decomposition
from .value_bounds import infer_value_bounds

aten = torch.ops.aten

SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805
# The reciprocal of a divisor that stays this far from zero fits one int16 scale.
MIN_SAFE_DIVISOR = 0.1


@rewrite(aten.div)
def decompose_division(node: Node, edit: Editor) -> Node | None:
    """`x / d` becomes a product, and a rounding mode becomes `floor` or `trunc` of the quotient.

    In general the product is `x * reciprocal(d)`. If `d` has a known sign and can be near zero, it
    is `±(x * r) * r` with `r = rsqrt(|d|)`: the range of `1 / d` would be the square of that of
    `r`, and leave no resolution for typical values.
    """
    dividend, divisor = node.args[:2]
    if not is_float(dividend) or get_dtype(source(node)) != get_dtype(node):
        return None
    if rounding_mode := get_arguments(node).get("rounding_mode"):
        rounding_op = aten.floor.default if rounding_mode == "floor" else aten.trunc.default
        return edit(rounding_op, edit(aten.div.Tensor, dividend, divisor))
    if not (isinstance(divisor, Node) and is_float(divisor)) or get_constant(divisor) is not None:
        return None
    if is_op(divisor, aten.sqrt):
        return edit(aten.mul.Tensor, dividend, edit(aten.rsqrt.default, source(divisor)))
    low, high = infer_value_bounds(divisor)
    if 0 <= low < MIN_SAFE_DIVISOR:
        root = edit(aten.rsqrt.default, divisor)
        return edit(aten.mul.Tensor, edit(aten.mul.Tensor, dividend, root), root)
    if -MIN_SAFE_DIVISOR < high <= 0:
        root = edit(aten.rsqrt.default, edit(aten.mul.Tensor, divisor, -1.0))
        negated_root = edit(aten.mul.Tensor, root, -1.0)
        return edit(aten.mul.Tensor, edit(aten.mul.Tensor, dividend, root), negated_root)
    return edit(aten.mul.Tensor, dividend, edit(aten.reciprocal.default, divisor))


@rewrite(aten.reciprocal)
def decompose_reciprocal(node: Node, edit: Editor) -> Node | None:
    """`1 / x` becomes `±rsqrt(|x|)^2` if the sign of `x` is known, and moves before an `expand`."""
    x = source(node)
    if is_op(x, aten.expand, aten.expand_as):
        reciprocal = edit.copy_node(node, input=source(x))
        return edit(aten.expand.default, reciprocal, list(get_shape(x)))
    low, high = infer_value_bounds(x)
    if not is_float(x) or low < 0 < high:
        return None
    if low >= 0:
        root = edit(aten.rsqrt.default, x)
        return edit(aten.mul.Tensor, root, root)
    root = edit(aten.rsqrt.default, edit(aten.mul.Tensor, x, -1.0))
    return edit(aten.mul.Tensor, root, edit(aten.mul.Tensor, root, -1.0))


@rewrite(aten.sqrt)
def decompose_sqrt(node: Node, edit: Editor) -> Node | None:
    """`sqrt(x)` becomes `x * rsqrt(x + tiny)`, unless `decompose_division` will remove it."""
    x, user = source(node), get_sole_user(node)
    is_divisor = user is not None and is_op(user, aten.div) and user.args[1] is node
    if not is_float(x) or is_divisor:
        return None
    # The smallest normal number keeps sqrt(0) from becoming zero times infinity.
    shifted = edit(aten.add.Tensor, x, torch.finfo(get_dtype(x)).tiny)
    return edit(aten.mul.Tensor, x, edit(aten.rsqrt.default, shifted))


@rewrite(aten.log, aten.log2, aten.log10)
def decompose_logarithm(node: Node, edit: Editor) -> Node | None:
    """`log_b(x)` becomes `log(x^(1/4)) * 4 / log(b)`.

    The fourth root compresses 15 bits of dynamic range to what a lookup table resolves.
    """
    x = source(node)
    if not is_float(x) or (is_op(node, aten.log) and is_op(x, aten.rsqrt)):
        return None
    base = {"log2": 2, "log10": 10}.get(get_short_op_name(node), math.e)
    fourth_root = edit(aten.rsqrt.default, edit(aten.rsqrt.default, x))
    return edit(aten.mul.Tensor, edit(aten.log.default, fourth_root), 4 / math.log(base))


@rewrite(aten.pow, aten.square)
def decompose_power(node: Node, edit: Editor) -> Node | None:
    """`c^x` becomes `exp(x * log(c))`, and `x^c` a square, a root or a function of `x` alone."""
    base = node.args[0]
    if isinstance(base, int | float) and base > 0 and is_float(node.args[1]):
        return edit(aten.exp.default, edit(aten.mul.Tensor, node.args[1], math.log(base)))
    exponent = get_scalar(get_arguments(node).get("exponent", 2))
    if exponent is None or not (isinstance(base, Node) and is_float(base)):
        return None
    if not has_same_shape(base, node):
        return None
    op_by_exponent = {0.5: aten.sqrt, -0.5: aten.rsqrt, -1: aten.reciprocal}
    if exponent in op_by_exponent:
        return edit(op_by_exponent[exponent].default, base)
    if exponent == 2:
        return edit(aten.mul.Tensor, base, base)
    has_tensor_exponent = isinstance(node.args[1], Node)
    return edit(aten.pow.Tensor_Scalar, base, exponent) if has_tensor_exponent else None


@decomposition(aten.addcmul)
def decompose_addcmul(x: Tensor, left: Tensor, right: Tensor, value: float) -> Tensor:
    return x + left * right * value


@decomposition(aten.addcdiv)
def decompose_addcdiv(x: Tensor, dividend: Tensor, divisor: Tensor, value: float) -> Tensor:
    return x + dividend / divisor * value


@decomposition(aten.lerp)
def decompose_lerp(start: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    return start + (end - start) * weight


@decomposition(aten.glu)
def decompose_glu(x: Tensor, dim: int) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


@decomposition(aten.prelu)
def decompose_prelu(x: Tensor, slope: Tensor) -> Tensor:
    slope = slope.reshape(-1, *[1] * (x.dim() - 2)) if x.dim() else slope.reshape(())
    return x.relu() + slope * x.clamp(max=0)


@decomposition(aten.selu)
def decompose_selu(x: Tensor) -> Tensor:
    return torch.nn.functional.elu(x, SELU_ALPHA) * SELU_SCALE


@decomposition(aten.celu)
def decompose_celu(x: Tensor, alpha: float) -> Tensor | None:
    return torch.nn.functional.elu(x / alpha) * alpha if alpha > 0 else None


@decomposition(aten.elu)
def decompose_scaled_elu(
    x: Tensor, alpha: float, scale: float, input_scale: float
) -> Tensor | None:
    """Lowering builds the lookup table of `elu` without `scale` and `input_scale`."""
    if scale == input_scale == 1 or input_scale <= 0:
        return None
    return torch.nn.functional.elu(x * input_scale, alpha * input_scale) * (scale / input_scale)


@decomposition(aten.logit)
def decompose_logit(x: Tensor, eps: float | None) -> Tensor:
    x = x if eps is None else x.clamp(eps, 1 - eps)
    return x.log() - (1 - x).log()


@decomposition(aten.log_sigmoid)
def decompose_log_sigmoid(x: Tensor) -> Tensor:
    """`log(sigmoid(x)) = -log(1 + exp(-x))`, which is `softplus` with `beta=-1`."""
    return torch.nn.functional.softplus(x, -1.0, 20.0)


@decomposition(aten.sign)
def decompose_sign(x: Tensor) -> Tensor:
    return torch.where(x > 0, 1.0, torch.where(x < 0, -1.0, x))


@decomposition(aten.trunc)
def decompose_trunc(x: Tensor) -> Tensor:
    return x.relu().floor() + x.clamp(max=0).ceil()


@decomposition(aten.floor_divide)
def decompose_floor_divide(x: Tensor, divisor: Tensor | float) -> Tensor:
    return (x / divisor).floor()


@decomposition(aten.remainder)
def decompose_remainder(x: Tensor | float, divisor: Tensor | float) -> Tensor | None:
    """With a number as the divisor, it is a function of `x` alone and stays a lookup table."""
    return x - (x / divisor).floor() * divisor if isinstance(divisor, Tensor) else None


@decomposition(aten.clamp, aten.clip)
def decompose_tensor_clamp(x: Tensor, low: object, high: object) -> Tensor | None:
    """`clamp` with tensors as bounds becomes `minimum(maximum(x, low), high)`."""
    if not isinstance(low, Tensor) and not isinstance(high, Tensor):
        return None
    x = x.maximum(low) if isinstance(low, Tensor) else x
    return x.minimum(high) if isinstance(high, Tensor) else x


@rewrite(aten.hardtanh)
def replace_mask_clamp_with_maximum(node: Node, edit: Editor) -> Node | None:
    """`clamp(x, min=mask value)` becomes `maximum`, whose result still counts as masked."""
    if not is_float(node):
        return None
    low, high = get_clamp_bounds(node) or (0, 0)
    dtype_max = torch.finfo(get_dtype(node)).max
    if not (-dtype_max < low <= MAX_MASK_VALUE and high >= dtype_max):
        return None
    return edit(aten.maximum.default, source(node), edit.create_scalar(low, node))


@rewrite(aten.masked_fill)
def replace_masked_fill_with_where(node: Node, edit: Editor) -> Node | None:
    """`x.masked_fill(mask, c)` becomes `where(mask, c, x)`."""
    arguments = get_arguments(node)
    value = get_scalar(arguments["value"])
    if not is_float(node) or value is None:
        return None
    return edit(aten.where.self, arguments["mask"], edit.create_scalar(value, node), source(node))


@rewrite(aten.where, *COMPARISON_OPS)
def store_scalar_operands(node: Node, edit: Editor) -> Node | None:
    """A Python number in `where` or a comparison becomes a constant, which can be quantized."""
    arguments = get_arguments(node)
    operands = [arguments.get("input"), arguments.get("other")]
    template = node if is_op(node, aten.where) else operands[0]
    if not (isinstance(template, Node) and is_float(template)):
        return None
    if not any(isinstance(operand, int | float) for operand in operands):
        return None
    tensors = [
        edit.create_scalar(operand, template) if isinstance(operand, int | float) else operand
        for operand in operands
    ]
    if is_op(node, aten.where):
        return edit(aten.where.self, arguments["condition"], *tensors)
    return edit(getattr(aten, get_short_op_name(node)).Tensor, *tensors)


@rewrite(aten.ne)
def decompose_not_equal(node: Node, edit: Editor) -> Node | None:
    """`x != y` becomes `not (x == y)`."""
    if not all(map(is_float, node.args)):
        return None
    return edit(aten.logical_not.default, edit(aten.eq.Tensor, *node.args))


# Ops that are a sum and a product, which every integer backend has.
ARITHMETIC_RULES = (decompose_addcmul, decompose_addcdiv, decompose_lerp)
RULES = (
    *ARITHMETIC_RULES,
    decompose_division,
    decompose_reciprocal,
    decompose_sqrt,
    decompose_logarithm,
    decompose_power,
    decompose_glu,
    decompose_prelu,
    decompose_selu,
    decompose_celu,
    decompose_scaled_elu,
    decompose_logit,
    decompose_log_sigmoid,
    decompose_sign,
    decompose_trunc,
    decompose_floor_divide,
    decompose_remainder,
    decompose_tensor_clamp,
    replace_mask_clamp_with_maximum,
    replace_masked_fill_with_where,
    store_scalar_operands,
    decompose_not_equal,
)
