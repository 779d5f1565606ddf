"""Runs a calibration function on the float models, and records the calls that it makes."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from ..data.samples import MAX_BATCH_COUNT, count_bytes
from ..errors import EdgequantError
from ..program.calls import Call
from ..utils.upstream import get_tensor_version, pytree

MAX_RECORDED_BYTES = 2**32

# A calibration function: it gets a callable for each method, by name.
type Application = Callable[[dict[str, Callable[..., object]]], object]
# A method's name, and the index of one of its flat outputs.
type OutputKey = tuple[str, int]


@dataclass(frozen=True)
class RecordedCall:
    """One call of a method.

    Attributes:
        method: The method's name.
        call: A copy of the arguments.
        producers: For each tensor of `call` that a method returned, that output, by its id.
        starts_sequence: Whether the application changed the models' buffers before this call.
    """

    method: str
    call: Call
    producers: Mapping[int, OutputKey] = field(default_factory=dict)
    starts_sequence: bool = False


def record_calls(models: Mapping[str, nn.Module], application: Application) -> list[RecordedCall]:
    """Return the calls that `application` makes. The buffers of `models` are restored."""
    recorder = _Recorder(models)
    with _preserve_buffers(nn.ModuleList(models.values())), torch.no_grad():
        application({name: partial(recorder.call_method, name) for name in models})
    if unused := [name for name in models if all(x.method != name for x in recorder.calls)]:
        raise EdgequantError(f"The calibration function never calls the method {unused[0]!r}.")
    return recorder.calls


class _Recorder:
    def __init__(self, models: Mapping[str, nn.Module]) -> None:
        self.models = models
        self.calls: list[RecordedCall] = []
        self.byte_count = 0
        self.outputs: dict[int, tuple[weakref.ref[Tensor], OutputKey]] = {}
        self.buffer_versions = self._get_buffer_versions()

    def call_method(self, name: str, /, *args: object, **kwargs: object) -> object:
        producers: dict[int, OutputKey] = {}

        def copy_input(tensor: Tensor) -> Tensor:
            with torch.inference_mode(False):
                clone = tensor.detach().clone()
            if (entry := self.outputs.get(id(tensor))) and entry[0]() is tensor:
                producers[id(clone)] = entry[1]
            return clone

        call = pytree.tree_map_only(Tensor, copy_input, (args, kwargs))
        starts_sequence = self.buffer_versions != self._get_buffer_versions()
        self.calls.append(RecordedCall(name, call, producers, starts_sequence))
        self.byte_count += count_bytes(pytree.tree_leaves(call))
        if len(self.calls) > MAX_BATCH_COUNT or self.byte_count > MAX_RECORDED_BYTES:
            raise EdgequantError(
                f"The calibration function exceeds the limit of {MAX_BATCH_COUNT:,} calls or "
                f"{MAX_RECORDED_BYTES // 2**30} GiB of inputs."
            )
        result = self.models[name](*args, **kwargs)
        self.buffer_versions = self._get_buffer_versions()
        for index, output in enumerate(pytree.tree_leaves(result)):
            if isinstance(output, Tensor):
                self.outputs[id(output)] = (weakref.ref(output), (name, index))
        return result

    def _get_buffer_versions(self) -> list[tuple[int, int]]:
        buffers = (buffer for model in self.models.values() for buffer in model.buffers())
        return [(id(buffer), get_tensor_version(buffer)) for buffer in buffers]


@contextmanager
def _preserve_buffers(model: nn.Module) -> Iterator[None]:
    entries = [
        (module, name, buffer, buffer.detach().clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for module, name, buffer, value in entries:
            buffer.detach().copy_(value)
            setattr(module, name, buffer)
