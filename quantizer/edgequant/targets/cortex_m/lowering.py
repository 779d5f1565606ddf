"""Lowering to CMSIS-NN kernels through ExecuTorch's Cortex-M passes."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from edgequant_annotators.arguments import get_op_name

from ...errors import EdgequantError
from ...graph import qdq
from ...graph.editor import Editor
from ...graph.nodes import get_consumers, is_op, is_tensor
from ...graph.provenance import get_external_tag
from ..host import create_host_runner, load_kernels
from .support import ARM_MARKS

if TYPE_CHECKING:
    from executorch.exir import EdgeProgramManager

aten = torch.ops.aten

_FALLBACK_OP_NAMES = ("aten.convolution", "aten.avg_pool2d", "aten.max_pool2d")


def lower_program(core: str | None, program: ExportedProgram) -> EdgeProgramManager:
    """Replace the quantized ops of `program` with CMSIS-NN kernels.

    Args:
        core: A name such as `cortex-m4`, or `None` for a program that runs on every core.
        program: The exported quantized model.
    """
    if any(map(get_external_tag, program.graph.nodes)):
        raise EdgequantError(
            "`external` is not supported on Cortex-M targets, because lowering repacks the weights "
            "into new constants. Save the program without it."
        )
    load_kernels()
    from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
    from executorch.exir import to_edge

    from .edge_passes import create_pass_manager

    edge = to_edge(_make_images_contiguous(program), compile_config=cortex_m_edge_compile_config())
    return edge.transform(create_pass_manager(core))


def create_runner(core: str | None, program: ExportedProgram) -> Callable[..., list[Tensor]]:
    """Return a function that runs ExecuTorch's Python implementations of the kernels."""
    return create_host_runner(lower_program(core, program).exported_program().module())


def lower_cpu_fallback(edge: EdgeProgramManager) -> EdgeProgramManager:
    """Give CMSIS-NN kernels, for any core, to the ops that an Arm partitioner left on the CPU.

    Those are the conversions between float and integers, and int8 convolutions and pools.
    """
    from executorch.backends.cortex_m.passes.replace_quant_nodes_pass import ReplaceQuantNodesPass

    from .edge_passes import create_pass_manager

    has_fallback_op = False
    for node in edge.exported_program().graph.nodes:
        if _is_fallback_op(node):
            has_fallback_op = True
        elif "custom" in node.meta:  # The Cortex-M passes would run any marked op on raw integers.
            node.meta["custom"] = {
                k: v for k, v in node.meta["custom"].items() if k not in ARM_MARKS
            }
    if has_fallback_op:
        return edge.transform(create_pass_manager(None))
    return edge.transform([ReplaceQuantNodesPass()])


def _is_fallback_op(node: Node) -> bool:
    if node.op != "call_function" or not ARM_MARKS.keys() <= node.meta.get("custom", {}).keys():
        return False
    if get_op_name(node.target) == "getitem":
        return _is_fallback_op(node.all_input_nodes[0])
    if not getattr(node.target, "__name__", "").startswith(_FALLBACK_OP_NAMES):
        return False
    return node.all_input_nodes[0].args[-1:] == (torch.int8,)


def _is_channels_last_source(node: Node) -> bool:
    if node.op == "placeholder":
        return is_tensor(node) and not node.meta["val"].is_contiguous()
    return node.kwargs.get("memory_format") is torch.channels_last


def _make_images_contiguous(program: ExportedProgram) -> ExportedProgram:
    """Return `program` with no channels-last tensor but its inputs: the kernels reject them."""
    if not any(map(_is_channels_last_source, program.graph.nodes)):
        return program
    module = program.module()
    for node in list(filter(_is_channels_last_source, module.graph.nodes)):
        if node.op != "placeholder":
            node.update_kwarg("memory_format", torch.contiguous_format)
            continue
        consumers = get_consumers(node)
        # Integers are a quarter of the bytes to copy.
        is_quantized = all(is_op(consumer, qdq.QUANTIZE) for consumer in consumers)
        for tensor in consumers if is_quantized else [node]:
            _insert_contiguous_copy(tensor)
    module.recompile()
    return torch.export.export(module, *program.example_inputs)


def _insert_contiguous_copy(tensor: Node) -> None:
    consumers = get_consumers(tensor)
    edit = Editor(min(consumers), like=tensor)
    contiguous = edit(aten.clone.default, tensor, memory_format=torch.contiguous_format)
    for consumer in consumers:
        consumer.replace_input_with(tensor, contiguous)
