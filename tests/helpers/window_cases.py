"""Models with ops beyond the limits of Ethos-U55 or of CMSIS-NN, as `name: (factory, shape)`."""

import torch
import torch.nn.functional as F
from torch import nn

from helpers.harness import Net

IMAGE, SIGNAL = (1, 4, 13, 13), (1, 4, 37)


def _follow_convolution(layer):
    """Return a factory of a model in which `layer` has quantized neighbours."""
    return lambda: nn.Sequential(nn.Conv2d(4, 4, 1), layer, nn.Conv2d(4, 4, 1)).eval()


def _follow_conv1d(layer):
    return lambda: nn.Sequential(nn.Conv1d(4, 4, 1), layer, nn.Conv1d(4, 4, 1)).eval()


def _wrap_function(function):
    return Net(lambda model, x: function(x))


def _create_squeeze_excite():
    def forward(model, x):
        y = model.conv(x).relu()
        return model.head(y * model.gate(y.mean((2, 3), keepdim=True)).sigmoid())

    return Net(forward, conv=nn.Conv2d(4, 8, 3), gate=nn.Conv2d(8, 8, 1), head=nn.Conv2d(8, 4, 1))


def _create_token_mixer():
    def forward(model, x):
        y = model.linear(x)
        return ((y - y.mean(1, keepdim=True)).relu() * y.mean(2, keepdim=True).sigmoid() + 0.5)[0]

    return Net(forward, linear=nn.Linear(37, 8))


# Rewritten so that the NPU runs them.
U55_REWRITTEN = {
    "stride_4": (lambda: nn.Conv2d(4, 4, 5, stride=4, padding=2), IMAGE),
    "stride_5_depthwise": (lambda: nn.Conv2d(4, 4, 3, stride=5, padding=1, groups=4), IMAGE),
    "stride_4_dilated": (lambda: nn.Conv2d(4, 4, 3, stride=4, padding=2, dilation=2), IMAGE),
    "wide_conv1d": (lambda: nn.Conv1d(1, 4, 80, stride=2, padding=3), (1, 1, 200)),
    "filter_bank": (lambda: nn.Conv1d(1, 4, 400, stride=160), (1, 1, 1000)),
    "max_pool_stride_4": (_follow_convolution(nn.MaxPool2d(5, 4, 1)), IMAGE),
    "avg_pool_stride_4": (_follow_convolution(nn.AvgPool2d(4)), IMAGE),
}
# Left to CMSIS-NN.
U55_ON_CPU = {
    "transposed_stride_3": (
        _follow_convolution(nn.Sequential(nn.ConvTranspose2d(4, 4, 3, stride=3), nn.ReLU())),
        (1, 4, 5, 5),
    ),
    "avg_pool_of_a_batch": (_follow_convolution(nn.AvgPool2d(2)), (2, 4, 6, 6)),
}
# Every layer and pool of these gets a CMSIS-NN kernel.
CORTEX_M = {
    "squeeze_excite": (_create_squeeze_excite, IMAGE),
    "broadcasts": (_create_token_mixer, SIGNAL),
    "max_pool1d": (_follow_conv1d(nn.MaxPool1d(2)), SIGNAL),
    "padded_avg_pool1d": (_follow_conv1d(nn.AvgPool1d(3, 2, 1)), SIGNAL),
    "ceil_max_pool": (_follow_convolution(nn.MaxPool2d(4, 3, 1, ceil_mode=True)), IMAGE),
    "ceil_avg_pool": (_follow_convolution(nn.AvgPool2d(2, ceil_mode=True)), IMAGE),
    "output_padding": (_follow_convolution(nn.ConvTranspose2d(4, 4, 3, 2, 1, 1)), IMAGE),
    "negative_pad": (
        _follow_convolution(_wrap_function(lambda x: F.pad(x, (-1, 2, 1, -2)))),
        IMAGE,
    ),
    "hardswish": (_follow_conv1d(nn.Sequential(nn.Hardswish(), nn.Hardswish())), SIGNAL),
    "unbatched": (lambda: nn.Sequential(nn.Conv2d(4, 4, 3), nn.MaxPool2d(2)), IMAGE[1:]),
    "mm": (lambda: _wrap_function(lambda x: torch.mm(x, x.T)), SIGNAL[1:]),
    "clamped_softmax": (lambda: _wrap_function(lambda x: x.softmax(-1).clamp(1e-6, 1)), (16, 8)),
}
