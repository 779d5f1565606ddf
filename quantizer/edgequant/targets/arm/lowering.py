"""Lowering through ExecuTorch's Arm partitioners."""

import copy
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

from edgequant_annotators.arguments import has_static_shape

from ...backend.estimate import sum_delegate_estimates
from ...errors import EdgequantError
from ...graph.nodes import is_tensor
from ...graph.provenance import get_external_tag
from ...utils.upstream import get_arm_output_format
from ..cortex_m.lowering import lower_cpu_fallback
from ..host import create_host_runner, load_kernels
from .reference_model import ReferenceModel

if TYPE_CHECKING:
    from executorch.backends.arm.common.arm_compile_spec import ArmCompileSpec
    from executorch.exir import EdgeProgramManager
    from executorch.exir.backend.partitioner import Partitioner

TOSA_PROFILE = "TOSA-1.0+INT+int16+int4+cf"


def require_packages(extra: str, *packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise EdgequantError(
                f"This target needs {package}, from the {extra} extra. "
                f'In a clone of edgequant, run: pip install ".[{extra}]"'
            )


def create_compile_spec(name: str) -> ArmCompileSpec:
    """Return the default compile spec of `tosa`, `vgf` or an Ethos-U configuration."""
    require_packages("vgf" if name == "vgf" else "arm", "tosa_tools")
    if name == "tosa":
        from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec

        return TosaCompileSpec(TOSA_PROFILE)
    if name == "vgf":
        from executorch.backends.arm.vgf import VgfCompileSpec

        return VgfCompileSpec()
    from executorch.backends.arm.ethosu import EthosUCompileSpec

    return EthosUCompileSpec(name)


def get_backend_name(spec: ArmCompileSpec) -> str:
    """Return `tosa`, `vgf` or `ethos-u`."""
    output_format = get_arm_output_format(spec)
    return "ethos-u" if output_format == "vela" else output_format


def lower_program(spec: ArmCompileSpec, program: ExportedProgram) -> EdgeProgramManager:
    """Delegate `program` to the backend of `spec`.

    On Ethos-U, the integer ops that stay on the CPU become CMSIS-NN kernels.
    """
    _reject_external_constants(program)
    spec = copy.deepcopy(spec)  # Partitioners cache settings in it, which the program would store.
    match get_backend_name(spec):
        case "ethos-u":
            require_packages("arm", "tosa_tools", "ethosu")
            from .vela import compile_delegates

            edge = compile_delegates(spec, partial(_partition_program, spec, program))
            return lower_cpu_fallback(edge)
        case "vgf":
            require_packages("vgf", "tosa_tools", "model_converter")
            from executorch.backends.arm.vgf import VgfPartitioner

            return _partition_program(spec, program, VgfPartitioner(spec))
    return _lower_to_tosa(spec, program)


def can_limit_scratch(spec: ArmCompileSpec) -> bool:
    """Return whether Vela's arena cache size is the scratch size, and the user has not set it.

    With dedicated SRAM, that option is the size of the SRAM instead.
    """
    flags = " ".join(spec.compiler_flags)
    is_fixed = any(text in flags for text in ("Dedicated", "--arena-cache-size", "--optimise"))
    return get_backend_name(spec) == "ethos-u" and not is_fixed


def lower_within_scratch(
    spec: ArmCompileSpec, scratch_bytes: int, program: ExportedProgram
) -> EdgeProgramManager:
    """As `lower_program`, with Vela's fastest schedule within `scratch_bytes`, or its smallest."""
    spec = copy.deepcopy(spec)
    spec.compiler_flags.append(f"--arena-cache-size={scratch_bytes}")
    return lower_program(spec, program)


def _reject_external_constants(program: ExportedProgram) -> None:
    if any(map(get_external_tag, program.graph.nodes)):
        raise EdgequantError(
            "`external` cannot select constants on Arm targets, because the compiler packs a "
            "delegate's weights into one block. To move that block to a .ptd file on Ethos-U, use "
            "an EthosUCompileSpec with external_block_placements as the target."
        )


def _lower_to_tosa(spec: ArmCompileSpec, program: ExportedProgram) -> EdgeProgramManager:
    require_packages("arm", "tosa_tools")
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

    tosa_spec = spec if isinstance(spec, TosaCompileSpec) else TosaCompileSpec(spec.tosa_spec)
    return _partition_program(spec, program, TOSAPartitioner(tosa_spec))


def _partition_program(
    spec: ArmCompileSpec, program: ExportedProgram, partitioner: Partitioner
) -> EdgeProgramManager:
    if not spec.tosa_spec.support_extension("shape"):
        for node in filter(is_tensor, program.graph.find_nodes(op="placeholder")):
            if not has_static_shape(node):
                raise EdgequantError(
                    f"{spec.tosa_spec} has no dynamic shapes, and input {node.name!r} has one. "
                    "Export the model with static shapes."
                )
    load_kernels()
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    config = EdgeCompileConfig(_check_ir_validity=False)
    return to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=config)


def estimate_program(spec: ArmCompileSpec, program: ExportedProgram) -> dict[str, float]:
    """Compile `program` for Ethos-U, and return Vela's `cycles`, `sram_kib` and `flash_kib`."""
    return sum_delegate_estimates(lower_program(spec, program).exported_program().graph_module)


def create_runner(spec: ArmCompileSpec, program: ExportedProgram) -> Callable[..., list[Tensor]]:
    """Return a function that runs delegates on the TOSA reference model, and other ops in PyTorch.

    For Ethos-U and VGF it runs the TOSA graph that their compilers take, not the compiled code.
    """
    edge = _lower_to_tosa(copy.deepcopy(spec), program)
    if get_backend_name(spec) == "ethos-u":
        edge = lower_cpu_fallback(edge)
    module, reference_model = edge.exported_program().module(), ReferenceModel()

    def run_delegate(delegate: torch.nn.Module, *inputs: Tensor) -> list[Tensor]:
        return reference_model.run_delegate(delegate, *inputs)

    for submodule in module.modules():
        if isinstance(submodule, GraphModule):
            for node in submodule.graph.nodes:
                if node.target is torch.ops.higher_order.executorch_call_delegate:
                    node.target = run_delegate
            submodule.recompile()
    return create_host_runner(module)
