"""Cadence's Xtensa DSPs, through ExecuTorch's Cadence operators and their reference kernels."""

from collections.abc import Callable

import executorch.backends.cadence.aot.ref_implementations  # noqa: F401 - registers the kernels
import torch
from executorch.backends.cadence.aot import compiler
from executorch.backends.cadence.aot.compiler_funcs import QuantFusionPass
from executorch.backends.cadence.aot.quantizer import patterns
from executorch.backends.cadence.aot.utils import get_default_memory_config
from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram

from edgequant import Limits, Target
from edgequant.targets.host import create_host_runner
from edgequant_annotators import (
    Activation,
    Annotator,
    Bias,
    Weight,
    activation,
    convolution,
    elementwise,
)

# Each replaces dequantize, an op and quantize with one integer kernel.
PATTERNS = (
    patterns.Conv2dReluPattern0,
    patterns.Conv2dPattern,
    patterns.LinearPattern,
    patterns.AddPattern,
    patterns.ReluPattern0,
)
# One scale for the weight: the linear pattern silently drops a per-channel bias.
LINEAR = Annotator(torch.ops.aten.linear, input=Activation, weight=Weight(axis=None), bias=Bias)


def lower_program(program: ExportedProgram) -> EdgeProgramManager:
    # The fusion edits the program in place, so it gets a copy.
    program = torch.export.export(program.module(), *program.example_inputs)
    QuantFusionPass([pattern() for pattern in PATTERNS], program)(program.graph_module)
    return compiler._lower_ep_to_cadence(program)


def create_runner(program: ExportedProgram) -> Callable[..., list[torch.Tensor]]:
    return create_host_runner(lower_program(program).exported_program().module())


CADENCE = Target(
    "cadence",
    [convolution.conv.then(activation.relu), LINEAR, elementwise.add, activation.relu],
    limits=Limits(layer_rescale=64.0, integer_bias=True),
    lower=lower_program,
    runner=create_runner,
    backend_config=lambda: compiler.get_cadence_executorch_backend_config(
        get_default_memory_config()
    ),
    description="Cadence Xtensa DSPs",
)
