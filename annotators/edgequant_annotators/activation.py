"""Activations. `within` excludes the inputs where the function is flat from the range."""

from math import inf

import torch

from .annotator import mover, unary

aten = torch.ops.aten

relu = mover(aten.relu)
hardtanh = mover(aten.hardtanh)
clamp = mover(aten.clamp)
elu = unary(aten.elu)
leaky_relu = unary(aten.leaky_relu)
sigmoid = unary(aten.sigmoid, within=(-12, 12))
tanh = unary(aten.tanh, within=(-6, 6))
hardsigmoid = unary(aten.hardsigmoid, within=(-3.1, 3.1))
hardswish = unary(aten.hardswish, within=(-3.1, inf))
gelu = unary(aten.gelu, within=(-4.5, inf))
silu = unary(aten.silu, aten.mish, within=(-12, inf))

softplus = unary(aten.softplus)
# Other unary functions, which a backend can implement as a lookup table.
function = unary(
    *(aten.exp, aten.expm1, aten.log, aten.log1p, aten.log10, aten.reciprocal, aten.rsqrt),
    *(aten.sin, aten.cos, aten.tan, aten.sinh, aten.cosh, aten.erf, aten.erfinv),
    *(aten.asin, aten.acos, aten.atan, aten.asinh, aten.acosh, aten.atanh),
    *(aten.ceil, aten.floor, aten.round, aten.pow, aten.remainder),
)
