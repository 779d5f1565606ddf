"""Ops that move values without changing them, and so keep their qparams."""

import torch

from .annotator import Annotator, mover
from .op_categories import PERMUTE_OPS, SLICE_OPS, VIEW_OPS
from .roles import Activation, SameAs

aten = torch.ops.aten

view = mover(*VIEW_OPS)
permute = mover(*PERMUTE_OPS)
narrow = mover(*SLICE_OPS)
split = mover(aten.split, aten.split_with_sizes, aten.chunk, aten.unbind)
cat = Annotator(aten.cat, aten.stack, tensors=Activation, output=SameAs("tensors"))
pad = mover(aten.pad, aten.constant_pad_nd)
shuffle = mover(aten.pixel_shuffle, aten.pixel_unshuffle)
copy = mover(aten.clone, aten.alias, aten.alias_copy, aten.detach_copy, aten.contiguous)
repeat = mover(aten.expand, aten.expand_copy, aten.repeat)
flip = mover(aten.flip)
windows = mover(aten.unfold, aten.unfold_copy)
pick = mover(aten.index_select, aten.index)
gather = mover(aten.gather)
put = Annotator(aten.index_put, input=Activation, values=SameAs("input"), output=SameAs("input"))
# An embedding with per-tensor qparams, for backends that gather integers.
lookup = Annotator(aten.embedding, weight=Activation, output=SameAs("weight"))
