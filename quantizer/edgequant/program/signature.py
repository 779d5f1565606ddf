"""The inputs of an exported program, and how a call maps onto them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ..errors import EdgequantError, get_first_line
from ..utils.upstream import pytree
from .calls import Call, Parameters
from .inputs import InputSpec, Sample


class Signature:
    """The user inputs of an exported program.

    Attributes:
        inputs: One entry for each flat input; `None` for those that are not tensors.
        parameters: The names of the program's arguments.
        output_names: Each flat output's key path in the model's result, or else "output N".
    """

    def __init__(self, program: ExportedProgram) -> None:
        self._call_structure = program.call_spec.in_spec
        args, kwargs = self._call_structure.children()
        arg_names = getattr(program.module_call_graph[0].signature, "forward_arg_names", None)
        arg_names = arg_names or [f"arg_{index}" for index in range(args.num_children)]
        names = (*arg_names[: args.num_children], *kwargs.context)
        self._structures = dict(zip(names, (*args.children(), *kwargs.children()), strict=True))
        self.parameters = Parameters(names, names, names, has_var_keyword=True)

        placeholders = program.graph.find_nodes(op="placeholder")
        pairs = zip(placeholders, program.graph_signature.input_specs, strict=True)
        nodes = [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]
        self._example_values = [node.meta.get("val") for node in nodes]
        self.inputs = [InputSpec.from_placeholder(node) for node in nodes]

        # Export lowercases placeholder names, so an input that is not nested takes its parameter's.
        index = 0
        for name, structure in self._structures.items():
            if structure.is_leaf() and (spec := self.inputs[index]):
                self.inputs[index] = replace(spec, name=name)
            index += structure.num_leaves
        self.output_names = _get_output_names(program.call_spec.out_spec)

    @property
    def tensor_inputs(self) -> list[InputSpec]:
        """The entries of `inputs` that are tensors."""
        return [spec for spec in self.inputs if spec]

    def flatten_call(self, call: Call) -> Sample:
        """Return one value for each flat input. `call` may omit inputs that are not tensors."""
        args, kwargs = call
        arguments = dict(zip(self._structures, args, strict=False)) | kwargs
        sample: Sample = []
        for name, structure in self._structures.items():
            if name not in arguments:
                indices = range(len(sample), len(sample) + structure.num_leaves)
                sample += [self._find_flat_input(index, arguments) for index in indices]
                continue
            try:
                sample += structure.flatten_up_to(_match_sequence_type(arguments[name], structure))
            except ValueError as error:
                raise EdgequantError(
                    f"Input '{name}' is not nested as it was at export: {get_first_line(error)}"
                ) from error
        return sample

    def unflatten_sample(self, sample: Sample) -> Call:
        """Return the positional and keyword arguments that the flat `sample` stands for."""
        call: Call = pytree.tree_unflatten(sample, self._call_structure)
        return call

    def create_dummy_inputs(self) -> Sample:
        """Return flat inputs of zeros, with the shapes and memory formats of the export."""
        return [
            _create_zeros(spec, value) if spec else _get_hint(value)
            for spec, value in zip(self.inputs, self._example_values, strict=True)
        ]

    def _find_flat_input(self, index: int, arguments: Mapping[str, object]) -> object:
        """Return a flat input by its own name, or its value at export if it is not a tensor."""
        spec = self.inputs[index]
        if spec is None:
            return _get_hint(self._example_values[index])
        if spec.name not in arguments:
            raise EdgequantError(
                f"The calibration data have no input '{spec.name}'. They have "
                f"{', '.join(map(repr, arguments)) or 'none'}; the model takes "
                f"{', '.join(repr(other.name) for other in self.tensor_inputs)}."
            )
        return arguments[spec.name]


def _get_output_names(structure: pytree.TreeSpec) -> list[str]:
    names = []
    for index, path in enumerate(_iterate_key_paths(structure)):
        has_name = any(isinstance(key, str) for key in path)
        names.append(".".join(map(str, path)) if has_name else f"output {index}")
    return names


def _iterate_key_paths(structure: pytree.TreeSpec) -> Iterator[tuple[object, ...]]:
    """Yield the dictionary keys, field names and indices that lead to each leaf."""
    if structure.is_leaf():
        yield ()
        return
    keys = getattr(structure.context, "_fields", structure.context)
    if not isinstance(keys, list | tuple) or len(keys) != structure.num_children:
        keys = range(structure.num_children)
    for key, child in zip(keys, structure.children(), strict=True):
        for path in _iterate_key_paths(child):
            yield (key, *path)


def _match_sequence_type(value: object, structure: pytree.TreeSpec) -> object:
    """Undo a `DataLoader`'s conversion of tuples to lists."""
    if structure.type in (tuple, list) and isinstance(value, tuple | list):
        return structure.type(value)
    return value


def _create_zeros(spec: InputSpec, fake_tensor: Tensor) -> Tensor:
    strides = [_get_hint(stride) for stride in fake_tensor.stride()]
    is_channels_last = len(strides) == 4 and strides[1] == 1 and strides[3] != 1
    memory_format = torch.channels_last if is_channels_last else torch.contiguous_format
    return torch.zeros(spec.example).to(spec.device, spec.dtype, memory_format=memory_format)


def _get_hint(value: object) -> object:
    """Return the value that a symbolic integer had at export, and any other value unchanged."""
    return value.node.hint if isinstance(value, torch.SymInt) else value
