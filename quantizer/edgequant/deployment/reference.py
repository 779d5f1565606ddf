"""The float model that a program is compared with."""

from dataclasses import replace

import torch
from torch import nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from ..data.stream import CalibrationData, export_model
from ..errors import EdgequantError
from ..export.building import add_kv_cache
from ..export.program_info import MethodInfo, ValueInfo
from ..integrations import load_model
from ..integrations.loaded_model import LoadedModel
from ..program.calls import Call, Parameters
from ..program.inputs import InputSpec
from ..program.signature import Signature
from ..utils.files import PathLike
from ..utils.upstream import pytree

type Reference = LoadedModel | ExportedProgram | PathLike


def load_reference(reference: Reference, method: MethodInfo) -> LoadedModel:
    """Return `reference` as an exported program. A text encoder gets the length of `method`."""
    if isinstance(reference, LoadedModel):
        return replace(reference, program=add_kv_cache(reference.program))
    if isinstance(reference, ExportedProgram):
        return LoadedModel(reference)
    shapes = {value.name: value.shape for value in method.inputs if value.shape}
    sequence_length = shapes["input_ids"][-1] if "input_ids" in shapes else None
    is_named = isinstance(reference, str) and reference.startswith("hf:")
    if not is_named:
        return load_model(reference)
    context_length = shapes["tokens"][-1] if "tokens" in shapes else None
    model = load_model(
        reference, sequence_length=sequence_length, max_context_length=context_length
    )
    return load_reference(model, method)


def export_reference(model: nn.Module, method: MethodInfo, data: CalibrationData) -> LoadedModel:
    """Export `model` with the input shapes of `method`, nested as the inputs in `data` are."""
    inputs: dict[str, object] = {}
    shapes = ShapesCollection()
    for value in method.inputs:
        if value.shape is None:
            inputs[value.name] = value.value
            continue
        dtype = getattr(torch, value.dtype) if value.scale is None else torch.float32
        inputs[value.name] = torch.zeros(value.shape, dtype=dtype)
        if value.is_dynamic:
            shapes[inputs[value.name]] = [Dim.AUTO] * len(value.shape)

    call: Call = ((), inputs)
    if not inputs.keys() <= set(Parameters.from_module(model).keywords):
        structure = pytree.tree_structure(data.get_example(model, dynamic=False))
        if structure.num_leaves != len(inputs):
            raise EdgequantError(
                f"The data have {structure.num_leaves} inputs, but the program takes {len(inputs)}."
            )
        call = pytree.tree_unflatten(inputs.values(), structure)
    dynamic_shapes = shapes.dynamic_shapes(model, *call) if shapes else None
    return LoadedModel(export_model(model, call, dynamic_shapes))


def intersect_input_specs(signature: Signature, method: MethodInfo) -> list[InputSpec | None]:
    """Return the inputs that both the float model's `signature` and the program's `method` take."""
    if len(signature.inputs) != len(method.inputs):
        raise EdgequantError(
            f"The reference has {len(signature.inputs)} inputs and the program has "
            f"{len(method.inputs)}, so the program was not made from this model."
        )
    pairs = zip(signature.inputs, method.inputs, strict=True)
    return [_intersect_input_spec(spec, value) if spec else None for spec, value in pairs]


def _intersect_input_spec(spec: InputSpec, value: ValueInfo) -> InputSpec:
    shape = value.shape or ()
    bounds = [
        (low if value.is_dynamic else max(low, size), min(high, size))
        for (low, high), size in zip(spec.bounds, shape, strict=False)
    ]
    dtype = str(spec.dtype).removeprefix("torch.")
    has_same_dtype = value.dtype == dtype or value.scale is not None
    if len(shape) != len(spec.bounds) or any(a > b for a, b in bounds) or not has_same_dtype:
        raise EdgequantError(
            f"Input '{spec.name}' is {dtype}{list(spec.example)} in the reference, but "
            f"{value.dtype}{list(shape)} in the program."
        )
    pairs = zip(spec.example, bounds, strict=True)
    example = tuple(min(max(size, low), high) for size, (low, high) in pairs)
    return replace(spec, bounds=tuple(bounds), example=example)
