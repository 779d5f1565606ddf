"""Matrix products and embeddings. A product with a constant matrix arrives as `linear`."""

import torch

from .annotator import Annotator
from .roles import Activation, Bias, Weight

aten = torch.ops.aten

linear = Annotator(aten.linear, input=Activation, weight=Weight(axis=0), bias=Bias)
bmm = Annotator(aten.bmm, aten.mm, input=Activation, mat2=Activation)
# The rows of special tokens hold outliers, which would dominate one scale per row.
TABLE = Weight(axis=0, group=64)
embedding = Annotator(aten.embedding, weight=TABLE, output=None)
