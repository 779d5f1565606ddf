"""Pools, reductions and resampling."""

import torch

from .annotator import mover, unary
from .op_categories import AVERAGE_POOL_OPS

aten = torch.ops.aten

max_pool = mover(aten.max_pool2d)
avg_pool = mover(*AVERAGE_POOL_OPS)
mean = unary(aten.mean)
total = unary(aten.sum, aten.cumsum)
peak = mover(aten.amax, aten.amin)
nearest = mover(aten.upsample_nearest2d)
bilinear = mover(aten.upsample_bilinear2d)
