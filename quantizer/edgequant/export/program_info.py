"""Describes the contents of any `.pte` file, without running it."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..errors import EdgequantError
from ..utils.upstream import parse_pte
from .libraries import Library, find_libraries
from .metadata import METADATA_KEY, MethodMetadata, ProgramMetadata, TensorMetadata

if TYPE_CHECKING:
    from executorch.exir import schema

_MUTATED_INPUT = "mutated input"
# ExecuTorch's names of scalar types, where they differ from PyTorch's.
_DTYPE_NAMES = {
    "byte": "uint8",
    "char": "int8",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "half": "float16",
    "float": "float32",
    "double": "float64",
}


@dataclass(frozen=True)
class ValueInfo:
    """An input or output of a method.

    Attributes:
        name: Its name in the model, or else "input N" or "output N".
        dtype: A tensor's element type, or the type of another value.
        shape: A tensor's shape, with the maximum of each dynamic size; otherwise `None`.
        is_dynamic: Whether the tensor may be smaller than `shape`.
        dim_order: The tensor's axes in memory, outermost first.
        scale: With `zero_point`, the real value `(integer - zero_point) * scale` of an integer.
        mean: With `std`, the normalization that the program applies to a uint8 NHWC image.
        value: The value of a scalar, such as the result of a constant method.
    """

    name: str
    dtype: str
    shape: tuple[int, ...] | None = None
    is_dynamic: bool = False
    dim_order: tuple[int, ...] | None = None
    scale: float | None = None
    zero_point: int | None = None
    value: bool | int | float | str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


@dataclass(frozen=True)
class DelegateInfo:
    """A subgraph that a backend runs, and the size of its compiled data."""

    backend: str
    bytes: int


@dataclass(frozen=True)
class MethodInfo:
    """One method.

    Attributes:
        operators: How often each operator outside the delegates is called.
        planned_memory_bytes: The arena for tensors outside the delegates, and for state.
    """

    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    delegates: tuple[DelegateInfo, ...]
    operators: dict[str, int]
    planned_memory_bytes: int

    @property
    def is_constant(self) -> bool:
        """Whether the method only returns stored values, as `get_max_seq_len` does."""
        return not (self.inputs or self.delegates or self.operators)

    @property
    def model_outputs(self) -> list[ValueInfo]:
        """The outputs without the mutated inputs, which a program returns first."""
        return [value for value in self.outputs if not value.name.startswith(_MUTATED_INPUT)]


@dataclass(frozen=True)
class SizeBreakdown:
    """The bytes of a `.pte` file by part. The parts add up to `total`.

    Attributes:
        delegates: Compiled subgraphs. On Ethos-U they contain the weights.
        delegate_weights: Named data, where XNNPACK keeps its weights.
        constants: Weights and initial state of the operators outside the delegates.
        other: Instructions, metadata and padding.
    """

    total: int
    delegates: int
    delegate_weights: int
    constants: int
    other: int


@dataclass(frozen=True)
class ProgramInfo:
    """The contents of a `.pte` file.

    Attributes:
        target: The edgequant target, or `None` for a program from another source.
        methods: Each method by name.
        data_files: The names of the program's `.ptd` files, if edgequant wrote it.
        needs_data_files: Whether the program is known to keep constants in `.ptd` files.
        libraries: What an application must link.
    """

    target: str | None
    methods: dict[str, MethodInfo]
    size_bytes: SizeBreakdown
    data_files: tuple[str, ...]
    needs_data_files: bool
    libraries: tuple[Library, ...]

    @property
    def backends(self) -> list[str]:
        """The backend ids of all delegates, each once."""
        return sorted({d.backend for method in self.methods.values() for d in method.delegates})

    @property
    def operators(self) -> list[str]:
        """The operators of all methods, each once."""
        return sorted({name for method in self.methods.values() for name in method.operators})


def describe_program(content: bytes) -> ProgramInfo:
    """Return the description of the `.pte` file whose bytes are `content`."""
    if content[4:6] != b"ET":
        raise EdgequantError("this is not an ExecuTorch program: it lacks the .pte file header.")
    program, segment_offset = parse_pte(content)
    expected_size = max(
        (segment_offset + s.offset + s.size for s in program.segments if s.size), default=0
    )
    if len(content) < expected_size:
        raise EdgequantError(f"the file is truncated: {len(content)} of {expected_size} bytes.")

    metadata = _read_metadata(program, memoryview(content)[segment_offset:])
    methods = {plan.name: _describe_method(plan, program) for plan in program.execution_plan}
    for name, method in methods.items():
        if metadata and name in metadata.methods:
            methods[name] = _apply_metadata(method, metadata.methods[name])
        else:
            methods[name] = _apply_constant_methods(name, methods)
    data_files = tuple(metadata.data_files) if metadata else ()
    info = ProgramInfo(
        target=metadata.target if metadata else None,
        methods=methods,
        size_bytes=_compute_sizes(program, len(content)),
        data_files=data_files,
        needs_data_files=bool(data_files) or _has_external_tensors(program),
        libraries=(),
    )
    libraries = find_libraries(info.backends, info.operators, info.needs_data_files)
    return replace(info, libraries=libraries)


def _read_metadata(program: schema.Program, segment_data: memoryview) -> ProgramMetadata | None:
    for entry in program.named_data or ():
        if entry.key == METADATA_KEY:
            segment = program.segments[entry.segment_index]
            text = bytes(segment_data[segment.offset : segment.offset + segment.size])
            return ProgramMetadata.model_validate_json(text)
    return None


def _describe_method(plan: schema.ExecutionPlan, program: schema.Program) -> MethodInfo:
    from executorch.exir.schema import KernelCall

    instructions = (step.instr_args for chain in plan.chains for step in chain.instructions)
    called = (plan.operators[x.op_index] for x in instructions if isinstance(x, KernelCall))
    return MethodInfo(
        inputs=_describe_values("input", [plan.values[index] for index in plan.inputs]),
        outputs=_describe_values("output", [plan.values[index] for index in plan.outputs]),
        delegates=tuple(
            DelegateInfo(delegate.id, _get_delegate_size(delegate.processed, program))
            for delegate in plan.delegates
        ),
        operators=dict(Counter(f"{op.name}.{op.overload}".rstrip(".") for op in called)),
        # The first entry is reserved.
        planned_memory_bytes=sum(plan.non_const_buffer_sizes[1:]),
    )


def _describe_values(kind: str, values: list[schema.EValue]) -> tuple[ValueInfo, ...]:
    return tuple(_describe_value(f"{kind} {index}", x.val) for index, x in enumerate(values))


def _describe_value(name: str, value: object) -> ValueInfo:
    from executorch.exir import schema

    match value:
        case schema.Tensor():
            dtype = value.scalar_type.name.lower()
            return ValueInfo(
                name,
                _DTYPE_NAMES.get(dtype, dtype),
                shape=tuple(value.sizes),
                is_dynamic=value.shape_dynamism != schema.TensorShapeDynamism.STATIC,
                dim_order=tuple(value.dim_order),
            )
        case schema.Int(x) | schema.Bool(x) | schema.Double(x) | schema.String(x):
            return ValueInfo(name, type(x).__name__, value=x)
    return ValueInfo(name, "None" if isinstance(value, schema.Null) else type(value).__name__)


def _get_delegate_size(data: schema.BackendDelegateDataReference, program: schema.Program) -> int:
    from executorch.exir.schema import DataLocation

    if data.location == DataLocation.INLINE:
        return len(program.backend_delegate_data[data.index].data)
    return int(program.segments[data.index].size)


def _apply_metadata(method: MethodInfo, metadata: MethodMetadata) -> MethodInfo:
    def label_values(
        values: tuple[ValueInfo, ...], entries: list[TensorMetadata]
    ) -> tuple[ValueInfo, ...]:
        extra_count = len(values) - len(entries)
        extras = [TensorMetadata(name=f"{_MUTATED_INPUT} {index}") for index in range(extra_count)]
        pairs = zip(values, extras + entries, strict=True)
        return tuple(replace(value, **entry.model_dump()) for value, entry in pairs)

    inputs = label_values(method.inputs, metadata.inputs)
    return replace(method, inputs=inputs, outputs=label_values(method.outputs, metadata.outputs))


def _apply_constant_methods(name: str, methods: dict[str, MethodInfo]) -> MethodInfo:
    """Add the scales that ExecuTorch's `QuantizeInputs` and `QuantizeOutputs` passes record."""

    def add_scale(value: ValueInfo) -> ValueInfo:
        key = value.name.replace(" ", "")
        for prefix in (f"{name}_{key}", key):
            if f"{prefix}_scale" in methods and f"{prefix}_zp" in methods:
                scale = methods[f"{prefix}_scale"].outputs[0].value
                zero_point = methods[f"{prefix}_zp"].outputs[0].value
                if value.shape and isinstance(scale, float) and isinstance(zero_point, int):
                    return replace(value, scale=scale, zero_point=zero_point)
        return value

    method = methods[name]
    inputs, outputs = tuple(map(add_scale, method.inputs)), tuple(map(add_scale, method.outputs))
    return replace(method, inputs=inputs, outputs=outputs)


def _compute_sizes(program: schema.Program, total: int) -> SizeBreakdown:
    # Methods may share a delegate's data, and named entries a segment.
    references = [d.processed for plan in program.execution_plan for d in plan.delegates]
    unique_references = {(data.location, data.index): data for data in references}
    delegates = sum(_get_delegate_size(data, program) for data in unique_references.values())
    named_segments = {x.segment_index for x in program.named_data or () if x.key != METADATA_KEY}
    delegate_weights = sum(program.segments[index].size for index in named_segments)
    tables = [program.constant_segment, *(program.mutable_data_segments or ())]
    constants = sum(program.segments[x.segment_index].size for x in tables if x and x.offsets)
    constants += sum(len(buffer.storage) for buffer in program.constant_buffer)
    other = total - delegates - delegate_weights - constants
    return SizeBreakdown(total, delegates, delegate_weights, constants, other)


def _has_external_tensors(program: schema.Program) -> bool:
    from executorch.exir.schema import TensorDataLocation

    values = (value.val for plan in program.execution_plan for value in plan.values)
    tensor_infos = (getattr(value, "extra_tensor_info", None) for value in values)
    return any(info and info.location == TensorDataLocation.EXTERNAL for info in tensor_infos)
