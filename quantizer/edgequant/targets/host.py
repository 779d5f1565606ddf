"""Helpers that run a lowered program in this process."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.graph import CodeGen

from ..utils.upstream import pytree


def load_kernels() -> None:
    """Register the kernels that quantize and dequantize outside a delegate."""
    # If imported in the other order, XNNPACK runs five times slower.
    for name in ("executorch.extension.pybindings.portable_lib", "executorch.kernels.quantized"):
        importlib.import_module(name)


def get_buffer_initialization_passes(program: ExportedProgram) -> list[Callable[..., object]]:
    """Return the passes that store each mutable buffer's initial value, which ExecuTorch omits."""
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    values, buffers = program.state_dict | program.constants, program.graph_signature
    names = [name for name, path in buffers.inputs_to_buffers.items() if values[path].any()]
    return [InitializedMutableBufferPass(names)] if names else []


def create_host_runner(module: GraphModule) -> Callable[..., list[Tensor]]:
    """Return a function from flat inputs to flat outputs, with its own copy of the buffers."""
    for submodule in module.modules():
        for name, buffer in submodule.named_buffers(recurse=False):
            setattr(submodule, name, buffer.clone())
    module.graph.set_codegen(CodeGen())
    module.recompile()
    return torch.no_grad()(lambda *inputs: pytree.tree_leaves(module.forward(*inputs)))
