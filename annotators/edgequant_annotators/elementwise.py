"""Arithmetic and comparisons between two tensors."""

import torch

from .annotator import Annotator
from .op_categories import COMPARISON_OPS
from .roles import Activation, SameAs

aten = torch.ops.aten

add = Annotator(aten.add, input=Activation, other=Activation)
sub = Annotator(aten.sub, input=Activation, other=Activation)
mul = Annotator(aten.mul, input=Activation, other=Activation)

_SHARED = SameAs("input")
extremum = Annotator(aten.maximum, aten.minimum, input=Activation, other=_SHARED, output=_SHARED)
where = Annotator(aten.where, input=Activation, other=_SHARED, output=_SHARED)
compare = Annotator(*COMPARISON_OPS, input=Activation, other=_SHARED, output=None)
absolute = Annotator(aten.abs, input=Activation)
negate = Annotator(aten.neg, input=Activation, output=_SHARED)
argmax = Annotator(aten.argmax, input=Activation, output=None)
