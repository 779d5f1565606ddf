"""Espressif's ESP32 family, through ExecuTorch's ESP-NN delegate and its bit-exact emulator."""

from collections.abc import Callable

import torch
from executorch.backends.espressif.lowering import to_espnn_edge
from executorch.backends.espressif.reference import ProgramEmulator
from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from edgequant import Limits, Target
from edgequant_annotators import (
    Activation,
    Annotator,
    Condition,
    activation,
    convolution,
    elementwise,
    linear,
    movement,
    mover,
    pooling,
)
from edgequant_annotators.arguments import get_shape

aten = torch.ops.aten

FOUR_AXES = Condition(
    lambda node: all(len(get_shape(x)) <= 4 for x in (node, *node.all_input_nodes)),
    "ESP-NN takes at most 4 axes",
)
IMAGE_MEAN = Condition(
    lambda node: len(get_shape(node.args[0])) == 4 and {x % 4 for x in node.args[1]} == {2, 3},
    "ESP-NN averages only over an image's height and width",
)


def lower_program(program: ExportedProgram) -> EdgeProgramManager:
    edge, _report = to_espnn_edge(program)
    return edge


def create_runner(program: ExportedProgram) -> Callable[..., list[torch.Tensor]]:
    emulator = ProgramEmulator(lower_program(program).exported_program())
    return lambda *inputs: tree_leaves(emulator.run(*inputs, enable_io_processing=False))


ESP32 = Target(
    "esp32",
    [
        convolution.conv.then(activation.relu),
        linear.linear.then(activation.relu),
        elementwise.add.then(activation.relu),
        elementwise.mul,
        *(pooling.max_pool, mover(aten.avg_pool2d), pooling.mean.where(IMAGE_MEAN)),
        *(movement.view, movement.permute, movement.narrow, movement.cat),
        *(activation.relu, activation.sigmoid, activation.tanh, activation.gelu),
        *(activation.hardsigmoid, activation.hardswish, activation.leaky_relu),
        Annotator(aten.softmax, input=Activation, output=Activation(fixed=(0.0, 255 / 256))),
    ],
    conditions=(FOUR_AXES,),
    limits=Limits(layer_rescale=64.0),
    lower=lower_program,
    runner=create_runner,
    description="Espressif ESP32 chips, through ESP-NN",
)
