"""Convolutions."""

import torch
from torch.fx import Node

from .annotator import Annotator
from .arguments import get_arguments
from .roles import Activation, Bias, Weight

aten = torch.ops.aten


def _get_output_channel_axis(node: Node) -> int | None:
    # With groups, no single axis of a transposed weight indexes the output channels.
    return 1 if get_arguments(node)["groups"] == 1 else None


conv = Annotator(aten.conv1d, aten.conv2d, input=Activation, weight=Weight(axis=0), bias=Bias)
conv3d = Annotator(aten.conv3d, input=Activation, weight=Weight(axis=0), bias=Bias)
_TRANSPOSED = (aten.conv_transpose1d, aten.conv_transpose2d)
conv_transpose = Annotator(
    *_TRANSPOSED, input=Activation, weight=Weight(_get_output_channel_axis), bias=Bias
)
