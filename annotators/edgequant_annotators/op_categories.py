"""Groups of ATen ops with a common property. Each entry stands for all overloads of the op."""

import torch

aten = torch.ops.aten

# Ops that change the shape and keep the order of the elements.
VIEW_OPS = (aten.view, aten.view_copy, aten.reshape, aten.flatten, aten.squeeze, aten.unsqueeze)
PERMUTE_OPS = (aten.permute, aten.permute_copy)
SLICE_OPS = (aten.slice, aten.slice_copy)
# The canonical spellings of the ops that rearrange all elements.
LAYOUT_OPS = (aten.reshape, aten.permute_copy)
DROPOUT_OPS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)

ADDITIVE_OPS = (aten.add, aten.sub)
ARITHMETIC_OPS = (*ADDITIVE_OPS, aten.mul, aten.div)
COMPARISON_OPS = (aten.eq, aten.ne, aten.ge, aten.gt, aten.le, aten.lt)

CLAMP_OPS = (aten.relu, aten.hardtanh)
# Non-monotonic activations of the form x * gate(x).
SMOOTH_ACTIVATION_OPS = (aten.silu, aten.hardswish, aten.gelu, aten.mish)
ACTIVATION_OPS = (
    *CLAMP_OPS,
    *SMOOTH_ACTIVATION_OPS,
    *(aten.sigmoid, aten.hardsigmoid, aten.tanh, aten.leaky_relu, aten.elu),
)
# Each output element depends only on the input elements at the same index, after broadcasting.
ELEMENTWISE_OPS = (*ARITHMETIC_OPS, *ACTIVATION_OPS, aten.rsqrt, aten.pow, aten.neg)
# f(a * x) == a * f(x) for every a > 0, without being linear.
POSITIVELY_HOMOGENEOUS_OPS = (aten.relu, aten.leaky_relu, aten.max_pool2d)

AVERAGE_POOL_OPS = (aten.avg_pool2d, aten.adaptive_avg_pool2d)
POOL_OPS = (aten.max_pool2d, *AVERAGE_POOL_OPS)
UPSAMPLE_OPS = (aten.upsample_nearest2d, aten.upsample_bilinear2d)

# Normalizations over the last axes.
NORM_OPS = (aten.layer_norm, aten.rms_norm)
SOFTMAX_OPS = (aten.softmax, aten._softmax)
MATMUL_OPS = (aten.matmul, aten.bmm, aten.mm)
