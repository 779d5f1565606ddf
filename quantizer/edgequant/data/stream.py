"""Exports a model on its calibration data, and streams that data to the exported program."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils.data import DataLoader

from ..errors import EdgequantError, get_first_line
from ..program.calls import LABEL_KEYS, Call, Parameters
from ..program.inputs import Sample
from ..program.signature import Signature
from ..utils.upstream import pytree
from .batches import cast_input, resize_batches
from .files import read_arrays
from .sequences import SEQUENCE_START, SequenceStart

# The `dynamic_shapes` argument of `torch.export.export`.
type DynamicShapes = Mapping[str, object] | Sequence[object] | torch.export.ShapesCollection | None

_EMPTY_DATA_MESSAGE = "The calibration data are empty: pass at least one batch of real inputs."
# Storage types of token ids for which PyTorch has almost no operators.
_WIDE_UNSIGNED_DTYPES = (torch.uint16, torch.uint32, torch.uint64)


class CalibrationData:
    """Calibration data, which is read once and lazily.

    Args:
        source: An iterable of batches and `SEQUENCE_START` markers; or the whole dataset as one
            tensor, array, mapping or file path.
    """

    def __init__(self, source: object) -> None:
        self._is_file = isinstance(source, str | os.PathLike)
        self._is_data_loader = isinstance(source, DataLoader)
        if isinstance(source, str | os.PathLike):
            source = read_arrays(source)
        self.is_whole_dataset = isinstance(source, Tensor | np.ndarray | Mapping)
        if not isinstance(source, Iterable):
            raise EdgequantError(
                f"Calibration data must be an iterable of inputs, not a {type(source).__name__}."
            )
        items = iter([source] if self.is_whole_dataset else source)
        # The first batch starts a sequence whether or not a marker precedes it.
        first = next((item for item in items if item is not SEQUENCE_START), None)
        if first is None or (isinstance(first, Mapping) and not first):
            raise EdgequantError(_EMPTY_DATA_MESSAGE)
        self._first_item: object = first
        self._items: Iterator[object] = itertools.chain([first], items)

    def get_example(self, model: nn.Module, dynamic: bool) -> Call:
        """Return the inputs to export `model` on: the first batch, or one sample of a dataset.

        Args:
            model: The module whose `forward` names the inputs.
            dynamic: Whether the export has dynamic shapes. A dataset then gives two samples,
                since `torch.export` makes a size of 1 static.
        """
        call, _ = self._parse_item(self._first_item, Parameters.from_module(model))
        tensors = _get_tensors(call)
        if not tensors:
            raise EdgequantError(
                "The calibration data hold no tensors. Call a tokenizer with return_tensors='pt'."
            )
        if any(x.shape[:1] == (0,) for x in tensors):
            raise EdgequantError(_EMPTY_DATA_MESSAGE)
        if not self.is_whole_dataset:
            return call
        row_count = 2 if dynamic else 1
        example: Call = pytree.tree_map_only(
            Tensor, lambda x: x[:row_count] if x.dim() else x, call
        )
        return example

    def iterate_samples(self, signature: Signature) -> Iterator[Sample | SequenceStart]:
        """Return an iterator of checked flat inputs for `signature`, and of sequence starts.

        The first batch is read at once, so that data of the wrong form fail before other work.
        """
        batches = (batch for batch, _ in self.iterate_labeled_batches(signature))
        samples = resize_batches(signature.inputs, batches, self.is_whole_dataset)
        first = next((sample for sample in samples if sample is not SEQUENCE_START), None)
        if first is None:
            raise EdgequantError(_EMPTY_DATA_MESSAGE)
        return itertools.chain([first], samples)

    def iterate_labeled_batches(
        self, signature: Signature
    ) -> Iterator[tuple[Sample | SequenceStart, object]]:
        """Yield each item as unchecked flat inputs of any batch size, with its labels or `None`."""
        specs = signature.tensor_inputs
        sole_input_name = specs[0].name if len(specs) == 1 else None
        for item in self._items:
            if isinstance(item, SequenceStart):
                yield item, None
            else:
                call, labels = self._parse_item(item, signature.parameters, sole_input_name)
                yield signature.flatten_call(call), labels

    def _parse_item(
        self, item: object, parameters: Parameters, sole_input_name: str | None = None
    ) -> tuple[Call, object]:
        if self._is_file and isinstance(item, Mapping):
            names = [name for name in item if name not in LABEL_KEYS]
            # The only input array of a file may have any name.
            if len(names) == 1 and item.keys().isdisjoint(parameters.keywords):
                array = item[names[0]]
                call = parameters.parse_item({sole_input_name: array} if sole_input_name else array)
                return call, next((item[key] for key in LABEL_KEYS if key in item), None)
        return parameters.parse_labeled_item(item, self._is_data_loader)


def export_model(model: nn.Module, example: Call, dynamic_shapes: DynamicShapes) -> ExportedProgram:
    """Export `model` on a copy of `example`, in the model's own precision and on its device."""
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    device = devices.pop() if len(devices) == 1 else None

    def copy_input(tensor: Tensor) -> Tensor:
        # Only float64 is cast: a float32 input of a float16 model, such as a mask, may be intended.
        if tensor.dtype == torch.float64:
            tensor = cast_input(tensor, dtype)
        elif tensor.dtype in _WIDE_UNSIGNED_DTYPES:
            tensor = cast_input(tensor, torch.int64)
        return tensor.to(device=device, copy=True)

    args, kwargs = pytree.tree_map_only(Tensor, copy_input, example)
    try:
        return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        tensors = _get_tensors((args, kwargs))
        description = ", ".join(f"{x.dtype} of shape {list(x.shape)}" for x in tensors)
        raise EdgequantError(
            f"torch.export could not run the model on its example inputs ({description}): "
            f"{get_first_line(error)}"
        ) from error


def _get_tensors(call: Call) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, Tensor)]
