"""Stores a quantized model before lowering: one safetensors file with a JSON manifest."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

import safetensors.torch
import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from ..errors import EdgequantError, get_first_line
from ..graph.nodes import IS_MUTATED
from ..graph.provenance import PARAMETERS, get_parameter_names
from ..program.inputs import Sample
from ..utils.files import translate_read_errors
from ..utils.upstream import deserialize_exported_graph, serialize_exported_graph
from .verification import VerificationCase

# The manifest is a tensor of bytes, since a safetensors header is limited to 100 MB.
_MANIFEST_KEY = "edgequant.manifest"


@dataclass(frozen=True)
class Checkpoint:
    """What a `Result` needs to be lowered, verified and reported again.

    Attributes:
        program: The exported quantized model.
        module: The module that `program` was exported from, or that was unlifted from it.
        target: The target's registered name, or `None` for a custom target.
        recipe: The recipe, as TOML.
        report: The report before lowering, as JSON.
        cases: The samples for verification.
    """

    program: ExportedProgram
    module: GraphModule
    target: str | None
    recipe: str
    report: str
    cases: Sequence[VerificationCase]


class _TensorReference(BaseModel):
    key: str
    # A safetensors file holds contiguous tensors.
    is_channels_last: bool


type _StoredSample = list[_TensorReference | bool | int | float | str | None]


class _StoredCase(BaseModel):
    description: str
    samples: list[_StoredSample]
    expected: list[_StoredSample]
    is_sequence: bool


class _Manifest(BaseModel, ser_json_inf_nan="constants"):
    version: Literal[1]
    target: str | None
    recipe: str
    report: str
    graph: str
    state_dict: dict[str, _TensorReference]
    # The entries of `state_dict` that are parameters.
    parameters: list[str]
    constants: dict[str, _TensorReference]
    # The metadata of `get_attr` nodes, which export drops, by attribute name.
    parameter_names: dict[str, tuple[str, ...]]
    mutated_attributes: list[str]
    cases: list[_StoredCase]


class _TensorStore:
    """The tensors of a file. A tensor with several names is stored once."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self._key_by_id: dict[int, str] = {}

    def add_tensor(self, tensor: Tensor) -> _TensorReference:
        key = self._key_by_id.setdefault(id(tensor), str(len(self.tensors)))
        if key not in self.tensors:
            self.tensors[key] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        is_channels_last = tensor.is_contiguous(memory_format=torch.channels_last)
        return _TensorReference(
            key=key, is_channels_last=is_channels_last and not tensor.is_contiguous()
        )

    def get_tensor(self, reference: _TensorReference) -> Tensor:
        tensor = self.tensors[reference.key]
        if reference.is_channels_last:
            return tensor.contiguous(memory_format=torch.channels_last)
        return tensor

    def add_sample(self, sample: Sample) -> _StoredSample:
        values = [self.add_tensor(x) if isinstance(x, Tensor) else x for x in sample]
        return cast("_StoredSample", values)  # pydantic validates it

    def get_sample(self, sample: _StoredSample) -> Sample:
        return [self.get_tensor(x) if isinstance(x, _TensorReference) else x for x in sample]


def serialize_checkpoint(checkpoint: Checkpoint) -> bytes:
    """Return the contents of a checkpoint's file."""
    program, store = checkpoint.program, _TensorStore({})
    try:
        graph = serialize_exported_graph(program)
    except Exception as error:
        raise EdgequantError(f"The model cannot be serialized: {get_first_line(error)}") from error
    attributes = checkpoint.module.graph.find_nodes(op="get_attr")
    manifest = _Manifest(
        version=1,
        target=checkpoint.target,
        recipe=checkpoint.recipe,
        report=checkpoint.report,
        graph=graph,
        state_dict={name: store.add_tensor(x) for name, x in program.state_dict.items()},
        parameters=list(program.graph_signature.parameters),
        constants={name: store.add_tensor(x) for name, x in program.constants.items()},
        parameter_names={node.target: get_parameter_names(node) for node in attributes},
        mutated_attributes=[node.target for node in attributes if IS_MUTATED in node.meta],
        cases=[
            _StoredCase(
                description=case.description,
                samples=list(map(store.add_sample, case.samples)),
                expected=list(map(store.add_sample, case.expected)),
                is_sequence=case.is_sequence,
            )
            for case in checkpoint.cases
        ],
    )
    manifest_bytes = torch.frombuffer(
        bytearray(manifest.model_dump_json(), "utf-8"), dtype=torch.uint8
    )
    return safetensors.torch.save(store.tensors | {_MANIFEST_KEY: manifest_bytes})


def read_checkpoint(path: Path) -> Checkpoint:
    """Read the checkpoint at `path`."""
    with translate_read_errors(path, "a complete edgequant checkpoint"):
        # Not mapped: the file may be replaced while the model is in use.
        store = _TensorStore(safetensors.torch.load(path.read_bytes()))
        if _MANIFEST_KEY not in store.tensors:
            raise EdgequantError("the file was not written by Result.save_checkpoint.")
        manifest = _Manifest.model_validate_json(store.tensors[_MANIFEST_KEY].numpy().tobytes())
        program = _restore_program(manifest, store)
        module = program.module()
        for node in module.graph.find_nodes(op="get_attr"):
            node.meta[PARAMETERS] = manifest.parameter_names.get(node.target, ())
            if node.target in manifest.mutated_attributes:
                node.meta[IS_MUTATED] = True
        cases = [
            VerificationCase(
                description=case.description,
                samples=list(map(store.get_sample, case.samples)),
                expected=list(map(store.get_sample, case.expected)),
                is_sequence=case.is_sequence,
            )
            for case in manifest.cases
        ]
    return Checkpoint(program, module, manifest.target, manifest.recipe, manifest.report, cases)


def _restore_program(manifest: _Manifest, store: _TensorStore) -> ExportedProgram:
    state_dict = {name: store.get_tensor(x) for name, x in manifest.state_dict.items()}
    for name in manifest.parameters:
        state_dict[name] = nn.Parameter(state_dict[name], requires_grad=False)
    constants = {name: store.get_tensor(x) for name, x in manifest.constants.items()}
    return deserialize_exported_graph(manifest.graph, state_dict, constants)
