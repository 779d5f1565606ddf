"""Exports a converted module, and lowers it to the bytes of a `.pte` file and its data files."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.passes import move_to_device_pass
from torch.fx import GraphModule, Node

from ..backend.estimate import iterate_delegate_estimates, sum_delegate_estimates
from ..backend.target import Target
from ..errors import EdgequantError, format_cause_chain
from ..graph import provenance
from ..graph.qdq import Grid
from ..program.inputs import UNBOUNDED, get_input_specs
from ..program.signature import Signature
from ..targets.host import get_buffer_initialization_passes
from ..utils.terminal import suppress_stdout
from ..utils.upstream import HigherOrderOperator, add_constant_methods, add_named_data
from .input_format import ImageFormat
from .metadata import METADATA_KEY, MethodMetadata, ProgramMetadata, TensorMetadata
from .program_info import ProgramInfo, describe_program

if TYPE_CHECKING:
    from executorch.exir import ExecutorchProgramManager

FORWARD = "forward"


@dataclass(frozen=True)
class ExportedMethod:
    """One method of a program, before lowering.

    Attributes:
        program: The exported graph.
        io_qparams: The qparams of the integer inputs and outputs, by "input NAME" or "output N".
        image_formats: The format of each uint8 image, by "input NAME".
    """

    program: ExportedProgram
    io_qparams: Mapping[str, Grid] = field(default_factory=dict)
    image_formats: Mapping[str, ImageFormat] = field(default_factory=dict)


@dataclass(frozen=True)
class LoweredProgram:
    """A program after lowering, with the graphs of one of its methods.

    Attributes:
        exported: The program before lowering.
        graph_module: The lowered graph, with its delegates.
        content: The bytes of the `.pte` file.
        data_files: The bytes of each `.ptd` file, by file name.
        method_name: The method that `exported` and `graph_module` are.
    """

    exported: ExportedProgram
    graph_module: GraphModule
    content: bytes
    data_files: dict[str, bytes]
    method_name: str = FORWARD

    @cached_property
    def info(self) -> ProgramInfo:
        """The description of `content`."""
        return describe_program(self.content)

    @property
    def program_kib(self) -> float:
        """The size of the `.pte` file and its data files."""
        return (len(self.content) + sum(map(len, self.data_files.values()))) / 1024

    @property
    def arena_bytes(self) -> int:
        """ExecuTorch's planned memory, for the tensors outside the delegates and for state."""
        return max(method.planned_memory_bytes for method in self.info.methods.values())

    @property
    def scratch_bytes(self) -> int:
        """The largest scratch buffer of a delegate, as far as its compiler reports one."""
        estimates = iterate_delegate_estimates(self.graph_module)
        return max((estimate.unplanned_scratch_bytes for estimate in estimates), default=0)

    @property
    def ram_kib(self) -> float:
        """The RAM for tensors during a call: the arena plus the largest scratch buffer."""
        return (self.arena_bytes + self.scratch_bytes) / 1024

    @property
    def estimate(self) -> dict[str, float] | None:
        """`cycles`, `sram_kib` and `flash_kib`, if the compilation of the delegates gave them."""
        has_estimates = any(iterate_delegate_estimates(self.graph_module))
        return sum_delegate_estimates(self.graph_module) if has_estimates else None


def export_module(module: GraphModule, signature: Signature) -> ExportedProgram:
    """Export a converted `module` on the CPU, with the dynamic sizes of `signature`."""
    inputs = signature.create_dummy_inputs()
    shapes = ShapesCollection()
    for index, current_spec in enumerate(get_input_specs(module.graph)):
        spec, value = signature.inputs[index], inputs[index]
        if spec and current_spec and isinstance(value, torch.Tensor):
            # With integer I/O, the module's dtype is no longer that of the signature.
            inputs[index] = value = value.to(current_spec.dtype)
            if current_spec.shape != spec.shape and None not in spec.shape:  # An NHWC image.
                inputs[index] = value.new_zeros(current_spec.example)
            if None in spec.shape:
                shapes[value] = [create_dim(*bounds) for bounds in spec.bounds]
    args, kwargs = signature.unflatten_sample(inputs)
    try:
        program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes or None)
    except Exception as error:
        message = f"torch.export could not export the quantized model. {format_cause_chain(error)}"
        raise EdgequantError(message) from error
    is_on_cpu = all(spec.device.type == "cpu" for spec in signature.tensor_inputs)
    return program if is_on_cpu else move_to_device_pass(program, "cpu")


def create_dim(low: int, high: int) -> object:
    if low == high:
        return Dim.STATIC
    return Dim.AUTO(min=low, max=None if high == UNBOUNDED else high)


def lower_program(program: ExportedProgram, target: Target) -> LoweredProgram:
    """Lower `program` as the method `forward`, with its own inputs and outputs."""
    return lower_methods({FORWARD: ExportedMethod(program)}, target)[FORWARD]


def lower_methods(
    methods: Mapping[str, ExportedMethod],
    target: Target,
    constant_methods: Mapping[str, object] | None = None,
    share_state: bool = False,
) -> dict[str, LoweredProgram]:
    """Lower each method with the target's partitioner, and serialize them as one program.

    Args:
        methods: The exported methods by name, whose constants may have external tags.
        target: The backend.
        constant_methods: The values that further methods return, by name.
        share_state: Whether mutable buffers of the same name are one buffer.
    """
    from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig
    from executorch.exir.passes import MemoryPlanningPass

    if target.lower is None:
        raise EdgequantError(
            f"Target {target.name!r} has no lowering: lower result.module yourself."
        )
    programs = {name: method.program for name, method in methods.items()}
    placeholders = (x for p in programs.values() for x in p.graph.find_nodes(op="placeholder"))
    stems = {
        node.name: stem for node in placeholders if (stem := provenance.get_external_tag(node))
    }
    file_names = sorted({f"{stem}.ptd" for stem in stems.values()})

    def get_stem(node: Node) -> str | None:
        return provenance.get_external_tag(node) or stems.get(node.name)

    config = (target.backend_config or ExecutorchBackendConfig)()
    initializers = (x for p in programs.values() for x in get_buffer_initialization_passes(p))
    config = replace(
        config,
        passes=[*config.passes, *initializers],
        external_constants=get_stem if stems else config.external_constants,
    )
    if share_state:
        planning = MemoryPlanningPass(share_mutable_buffers=True)
        config = replace(config, memory_planning_pass=planning, emit_mutable_buffer_names=True)
    metadata = ProgramMetadata(
        target=target.name,
        methods={name: _create_method_metadata(method) for name, method in methods.items()},
        data_files=file_names,
    )
    constants = _collect_constant_methods(metadata, constant_methods or {})
    try:
        with suppress_stdout():
            edges = {name: target.lower(program) for name, program in programs.items()}
            if list(edges) == [FORWARD]:
                edge = edges[FORWARD]
            else:  # The runtime's named data is keyed by content, so equal weights are merged.
                lowered = {name: x.exported_program() for name, x in edges.items()}
                edge = EdgeProgramManager(lowered, None, next(iter(edges.values())).compile_config)
            add_named_data(edge, METADATA_KEY, metadata.model_dump_json(exclude_none=True).encode())
            add_constant_methods(edge, constants)
            manager = edge.to_executorch(config)
    except EdgequantError:
        raise
    except Exception as error:
        features = "".join(dict.fromkeys(map(describe_unusual_features, programs.values())))
        raise EdgequantError(
            f"ExecuTorch could not lower the model for {target.name}."
            f"{features} {format_cause_chain(error)}"
        ) from error
    data_files = _read_data_files(manager)
    if missing := [name for name in file_names if name not in data_files]:
        raise EdgequantError(
            f"`external` assigns constants to {', '.join(missing)}, but the lowering for "
            f"{target.name} keeps them inside the program. Save without `external`."
        )
    content = manager.buffer
    return {
        name: LoweredProgram(
            program, manager.exported_program(name).graph_module, content, data_files, name
        )
        for name, program in programs.items()
    }


def _collect_constant_methods(
    metadata: ProgramMetadata, requested: Mapping[str, object]
) -> dict[str, object]:
    """Return the methods for integer qparams and the `requested` ones, after checking those."""
    constants: dict[str, object] = {}
    for name, method in metadata.methods.items():
        prefix = "" if name == FORWARD else f"{name}_"
        constants |= {prefix + key: x for key, x in _create_qparams_methods(method).items()}
    for name, value in requested.items():
        if not isinstance(name, str) or not name or name in metadata.methods or name in constants:
            raise EdgequantError(f"constant_methods needs a new method name, not {name!r}.")
        items = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(item, int | float | str | torch.Tensor) for item in items):
            raise EdgequantError(
                f"constant_methods[{name!r}] must be a number, a bool, a string, a tensor or a "
                f"list of those, not {value!r}."
            )
    return {**constants, **requested}


def describe_unusual_features(program: ExportedProgram) -> str:
    """Return a sentence on the program's control flow and dynamic shapes, or "" if it has none."""
    ops = (node.target for node in program.graph.nodes)
    features = sorted({f"torch.{op.name()}" for op in ops if isinstance(op, HigherOrderOperator)})
    if any(spec and None in spec.shape for spec in get_input_specs(program.graph)):
        features.append("dynamic shapes")
    if not features:
        return ""
    return f" The model uses {' and '.join(features)}, which this backend may not support."


def _create_method_metadata(method: ExportedMethod) -> MethodMetadata:
    def create_entry(name: str, key: str) -> TensorMetadata:
        if image := method.image_formats.get(key):
            return TensorMetadata(name=name, mean=tuple(image.mean), std=tuple(image.std))
        if grid := method.io_qparams.get(key):
            return TensorMetadata(name=name, scale=grid.scale, zero_point=grid.zero_point)
        return TensorMetadata(name=name)

    signature = Signature(method.program)
    input_names = [spec.name if spec else f"input {i}" for i, spec in enumerate(signature.inputs)]
    return MethodMetadata(
        inputs=[create_entry(name, f"input {name}") for name in input_names],
        outputs=[
            create_entry(name, f"output {i}") for i, name in enumerate(signature.output_names)
        ],
    )


def _create_qparams_methods(method: MethodMetadata) -> dict[str, float | int]:
    """Return methods such as `input0_scale`, named as by ExecuTorch's `QuantizeInputs` pass."""
    values: dict[str, float | int] = {}
    for kind, tensors in (("input", method.inputs), ("output", method.outputs)):
        for index, tensor in enumerate(tensors):
            if tensor.scale is not None:
                values[f"{kind}{index}_scale"] = tensor.scale
                values[f"{kind}{index}_zp"] = tensor.zero_point or 0
    return values


def _read_data_files(manager: ExecutorchProgramManager) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as directory:
        manager.write_tensor_data_to_file(directory)
        return {path.name: path.read_bytes() for path in sorted(Path(directory).iterdir())}
