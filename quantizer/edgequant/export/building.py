"""From a converted module to an exported method, with the options for its inputs and outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from torch.export import ExportedProgram
from torch.fx import GraphModule

from ..backend.target import Target
from ..config.budget import MemoryBudget
from ..config.recipe import Recipe
from ..conversion.decoder import convert_to_decoder
from ..graph.buffers import clone_mutable_buffers, copy_graph, get_mutable_buffers
from ..graph.causal_attention import find_causal_attention
from ..graph.qdq import Grid
from ..program.signature import Signature
from .input_format import ImageFormat, find_image_input, insert_image_normalization
from .integer_io import choose_io_qparams, remove_io_conversions
from .integer_state import store_state_as_integers
from .lowering import ExportedMethod, LoweredProgram, export_module


@dataclass(frozen=True)
class ProgramOptions:
    """The form of a program's inputs and outputs, and the memory that it may take."""

    integer_io: bool = False
    input_format: ImageFormat | None = None
    budget: MemoryBudget = field(default_factory=MemoryBudget)

    def override(self, integer_io: bool | None, input_format: ImageFormat | None) -> ProgramOptions:
        """Return these options with each argument that is not `None`."""
        return replace(
            self,
            integer_io=self.integer_io if integer_io is None else integer_io,
            input_format=input_format or self.input_format,
        )


def _copy_with_device_state(module: GraphModule, target: Target) -> GraphModule:
    module = clone_mutable_buffers(copy_graph(module))
    if target.capabilities.stores_integer_state:
        store_state_as_integers(module, target)
    return module


def get_device_qparams(
    module: GraphModule, signature: Signature, target: Target, recipe: Recipe
) -> dict[str, Grid]:
    """Return the qparams of the inputs and outputs that `integer_io` can make integer."""
    if get_mutable_buffers(module):  # An input that is appended to the state takes its qparams.
        module = _copy_with_device_state(module, target)
    qparams = choose_io_qparams(module, signature, target, recipe)
    return {name: grid for name, grid in qparams.items() if grid}


def export_for_device(
    module: GraphModule,
    signature: Signature,
    target: Target,
    recipe: Recipe,
    *,
    integer_io: bool = False,
    input_format: ImageFormat | None = None,
    io_qparams: Mapping[str, Grid] | None = None,
) -> ExportedProgram:
    """Export a copy of `module`, with the inputs, outputs and state that the device will have.

    Args:
        module: The converted graph, in its initial state.
        signature: The float model's signature.
        target: The backend.
        recipe: The recipe that `module` follows, which may ask for int16 inputs and outputs.
        integer_io: Whether float inputs and outputs become integers.
        input_format: The format of the model's image input, if it is not the model's own.
        io_qparams: Qparams for `integer_io` to use in place of those that it would choose.
    """
    module = _copy_with_device_state(module, target)
    qparams = choose_io_qparams(module, signature, target, recipe) if integer_io else {}
    if input_format is not None:
        index = find_image_input(signature, input_format)
        insert_image_normalization(module, index, input_format, target)
    if integer_io:
        remove_io_conversions(module, signature, {**qparams, **(io_qparams or {})})
    return export_module(module, signature)


def export_method(
    module: GraphModule,
    signature: Signature,
    target: Target,
    recipe: Recipe,
    *,
    integer_io: bool = False,
    input_format: ImageFormat | None = None,
    io_qparams: Mapping[str, Grid] | None = None,
) -> ExportedMethod:
    """Export a copy of `module` for `lower_methods`, as `export_for_device` does."""
    program = export_for_device(
        module,
        signature,
        target,
        recipe,
        integer_io=integer_io,
        input_format=input_format,
        io_qparams=io_qparams,
    )
    qparams = {}
    if integer_io:
        qparams = get_device_qparams(module, signature, target, recipe) | dict(io_qparams or {})
    image_formats = {}
    if input_format and (spec := signature.inputs[find_image_input(signature, input_format)]):
        image_formats[f"input {spec.name}"] = input_format
    return ExportedMethod(program, qparams, image_formats)


def fit_target_to_ram(target: Target, lowered: LoweredProgram, max_ram_kib: float) -> Target | None:
    """Return a target whose compiler trades cycles for RAM, or `None` if that cannot help.

    Args:
        target: The backend that produced `lowered`.
        lowered: A program that needs more than `max_ram_kib`.
        max_ram_kib: The budget for the arena and the scratch memory together.
    """
    scratch_bytes = int(max_ram_kib * 1024) - lowered.arena_bytes
    if target.lower_within_scratch is None or not 0 < scratch_bytes < lowered.scratch_bytes:
        return None
    return replace(target, lower=partial(target.lower_within_scratch, scratch_bytes))


def add_kv_cache(program: ExportedProgram) -> ExportedProgram:
    """Return a float decoder in the form that `save` writes, and any other program unchanged."""
    if not find_causal_attention(program.graph):
        return program
    return export_module(convert_to_decoder(program.module()), Signature(program))
