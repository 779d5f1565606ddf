"""Splits and joins batches to the batch size that a program was exported with."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from ..errors import EdgequantError
from ..program.inputs import InputSpec, InputSpecs, Sample, check_inputs
from .sequences import SequenceStart

# A batch, and the number of its rows that are not padding.
type CountedBatch = tuple[Sample, int]


def resize_batches(
    specs: InputSpecs, batches: Iterable[Sample | SequenceStart], is_whole_dataset: bool = False
) -> Iterator[Sample | SequenceStart]:
    """Yield checked batches that match `specs`, using every sample in order.

    Args:
        specs: The program's flat inputs.
        batches: Flat inputs of any batch size. Samples are never joined across a sequence start.
        is_whole_dataset: Whether one batch holds all the data. It is then split to the exported
            batch size even if that size is dynamic.
    """
    for item in resize_counted_batches(specs, batches, is_whole_dataset):
        yield item if isinstance(item, SequenceStart) else item[0]


def resize_counted_batches(
    specs: InputSpecs, batches: Iterable[Sample | SequenceStart], is_whole_dataset: bool
) -> Iterator[CountedBatch | SequenceStart]:
    """As `resize_batches`, with the number of rows in each batch before its padding."""
    for is_marker, items in itertools.groupby(batches, lambda x: isinstance(x, SequenceStart)):
        if is_marker:
            yield SequenceStart.SEQUENCE_START
            continue
        sequence = (item for item in items if not isinstance(item, SequenceStart))
        for batch, row_count in _resize_sequence(specs, sequence, is_whole_dataset):
            check_inputs(specs, batch)
            yield batch, row_count


def _resize_sequence(
    specs: InputSpecs, batches: Iterable[Sample], is_whole_dataset: bool
) -> Iterator[CountedBatch]:
    normalized = (entry for batch in batches for entry in _unstack_batch(specs, batch))
    # The first axis of the first input is the batch axis, in every input that has its size.
    leading = next((spec for spec in specs if spec and spec.shape), None)
    if leading is None:
        return ((batch, 1) for batch in normalized)
    is_batched = [spec is not None and spec.example[:1] == leading.example[:1] for spec in specs]
    if leading.shape[0] is not None:
        return _RowBuffer(is_batched, leading.shape[0]).regroup_rows(normalized)
    size = leading.example[0] if is_whole_dataset else leading.bounds[0][1]
    chunks = (chunk for batch in normalized for chunk in _split_batch(batch, is_batched, size))
    return ((chunk, _count_rows(chunk, is_batched)) for chunk in chunks)


def _unstack_batch(specs: InputSpecs, batch: Sample) -> Iterator[Sample]:
    """Yield the normalized batch, or each of its entries if it is a stack of whole inputs."""
    stacks = (x for spec, x in zip(specs, batch, strict=True) if _is_stack(spec, x))
    first_stack = next(stacks, None)
    if not isinstance(first_stack, Tensor):
        yield _normalize_batch(specs, batch)
        return
    is_tensor = [spec is not None for spec in specs]
    stacked = [_to_stack(spec, x, len(first_stack)) for spec, x in zip(specs, batch, strict=True)]
    for index in range(_count_rows(stacked, is_tensor)):
        yield _normalize_batch(specs, _index_batch(stacked, is_tensor, index))


def _is_stack(spec: InputSpec | None, value: object) -> bool:
    if spec is None or not isinstance(value, Tensor) or value.dim() == 0:
        return False
    return spec.accepts_shape(value.shape[1:])


def _to_stack(spec: InputSpec | None, value: object, entry_count: int) -> object:
    """Divide an unstacked input among the entries of a stack, or else repeat it for each."""
    if spec is None or _is_stack(spec, value):
        return value
    tensor = _normalize_input(spec, value)
    if tensor.dim() and len(tensor) == entry_count * spec.example[0]:
        return tensor.unflatten(0, (entry_count, spec.example[0]))
    if spec.accepts_shape(tensor.shape):
        return tensor.expand(entry_count, *tensor.shape)
    return tensor


def _normalize_batch(specs: InputSpecs, batch: Sample) -> Sample:
    pairs = zip(specs, batch, strict=True)
    return [_normalize_input(spec, value) if spec else value for spec, value in pairs]


def _normalize_input(spec: InputSpec, value: object) -> Tensor:
    """Return `value` with the dtype and device of `spec`, and with a batch axis."""
    tensor = cast_input(spec.require_tensor(value), spec.dtype).to(spec.device)
    if spec.shape and spec.accepts_shape((spec.example[0], *tensor.shape)):
        return tensor[None]
    has_same_rank = tensor.dim() == len(spec.shape)
    if not has_same_rank or not spec.accepts_shape((*spec.example[:1], *tensor.shape[1:])):
        raise spec.create_shape_error(tensor)
    return tensor


def cast_input(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor` as `dtype` if only its storage type differs, and otherwise unchanged.

    Floats are cast to a narrower type, since NumPy defaults to float64 and has no bfloat16.
    Integers and booleans are cast if that changes no value. Integers are never cast to float:
    they are probably pixels that lack their normalization.
    """
    if tensor.is_floating_point() and dtype.is_floating_point:
        return tensor.to(dtype) if tensor.itemsize > dtype.itemsize else tensor
    if tensor.dtype != dtype and _is_integral(tensor.dtype) and _is_integral(dtype):
        converted = tensor.to(dtype)
        if torch.equal(converted.long(), tensor.long()):
            return converted
    return tensor


def _is_integral(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _count_rows(batch: Sample, is_batched: Sequence[bool]) -> int:
    batched = itertools.compress(batch, is_batched)
    row_counts = {len(x) for x in batched if isinstance(x, Tensor)}
    if len(row_counts) > 1:
        raise EdgequantError(
            f"The calibration inputs hold different numbers of samples: {sorted(row_counts)}."
        )
    return row_counts.pop()


def _index_batch(batch: Sample, is_batched: Sequence[bool], index: int | slice) -> Sample:
    pairs = zip(batch, is_batched, strict=True)
    return [x[index] if batched and isinstance(x, Tensor) else x for x, batched in pairs]


def _split_batch(batch: Sample, is_batched: Sequence[bool], size: int) -> Iterator[Sample]:
    for start in range(0, _count_rows(batch, is_batched), size):
        yield _index_batch(batch, is_batched, slice(start, start + size))


class _RowBuffer:
    """Collects rows until they fill a batch of a static size."""

    def __init__(self, is_batched: Sequence[bool], batch_size: int) -> None:
        self.is_batched = is_batched
        self.batch_size = batch_size
        self.rows: list[Sample] = []

    def regroup_rows(self, batches: Iterable[Sample]) -> Iterator[CountedBatch]:
        """Yield the rows of `batches`, in order, in batches of `batch_size`."""
        for batch in batches:
            if not self.rows and _count_rows(batch, self.is_batched) == self.batch_size:
                yield batch, self.batch_size
                continue
            for row in _split_batch(batch, self.is_batched, 1):
                if self.rows and _get_shapes(row) != _get_shapes(self.rows[0]):
                    yield self._flush_rows()
                # A data loader may write its next batch into the same memory.
                self.rows.append([x.clone() if isinstance(x, Tensor) else x for x in row])
                if len(self.rows) == self.batch_size:
                    yield self._flush_rows()
        if self.rows:
            yield self._flush_rows()

    def _flush_rows(self) -> CountedBatch:
        """Return the buffered rows as one batch, repeated as needed to fill it."""
        rows = itertools.islice(itertools.cycle(self.rows), self.batch_size)
        row_count, self.rows = len(self.rows), []
        columns = zip(zip(*rows, strict=True), self.is_batched, strict=True)
        batch = [torch.cat(column) if batched else column[0] for column, batched in columns]
        return batch, row_count


def _get_shapes(row: Sample) -> list[torch.Size]:
    return [x.shape for x in row if isinstance(x, Tensor)]
