"""Holds all calibration batches, in bounded memory, for repeated access."""

import io
import tempfile
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import IO

import torch
from torch import Tensor

from ..errors import EdgequantError
from ..program.inputs import Sample
from .sequences import SequenceStart

MAX_BATCH_COUNT = 100_000
MAX_TOTAL_BYTES = 2**34
# Batches beyond this size are written to a temporary file.
MAX_MEMORY_BYTES = 2**28


def count_bytes(values: Iterable[object]) -> int:
    """Return the total size of the tensors among `values`."""
    return sum(value.nbytes for value in values if isinstance(value, Tensor))


def clone_sample(sample: Iterable[object]) -> Sample:
    """Return a copy of `sample` outside autograd."""
    return [x.detach().clone() if isinstance(x, Tensor) else x for x in sample]


class SampleStore:
    """A list of samples, divided into the sequences of a stateful model."""

    def __init__(
        self,
        items: Iterable[Sample | SequenceStart] = (),
        initial_states: Mapping[int, Mapping[str, Tensor]] | None = None,
    ) -> None:
        """Read `items` once.

        Args:
            items: The samples, and the markers between their sequences.
            initial_states: The mutable buffers at the start of a sequence, by its first index, if
                they are not the model's own.

        Raises:
            EdgequantError: If they exceed `MAX_BATCH_COUNT` or `MAX_TOTAL_BYTES`.
        """
        # A sample, or its byte range in the file.
        self._entries: list[Sample | range] = []
        self._starts = [0]
        self.byte_count = 0
        self.initial_states = initial_states or {}
        for item in items:
            if isinstance(item, SequenceStart):
                self._starts.append(len(self))
            else:
                self._append_sample(item)
            if (
                max(len(self), len(self._starts) - 1) > MAX_BATCH_COUNT
                or self.byte_count > MAX_TOTAL_BYTES
            ):
                raise EdgequantError(
                    f"The calibration data exceed the limit of {MAX_BATCH_COUNT:,} batches or "
                    f"{MAX_TOTAL_BYTES // 2**30} GiB. If they come from an endless generator, "
                    "bound it with itertools.islice; a few hundred batches are usually enough."
                )

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Sample:
        entry = self._entries[index]
        if isinstance(entry, list):
            return entry
        self._file.seek(entry.start)
        sample: Sample = torch.load(io.BytesIO(self._file.read(len(entry))), weights_only=True)
        return sample

    @property
    def sequences(self) -> list[range]:
        """The indices of each non-empty sequence."""
        ranges = map(range, self._starts, [*self._starts[1:], len(self)], strict=True)
        return [indices for indices in ranges if indices]

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(prefix="edgequant-")

    def _append_sample(self, sample: Sample) -> None:
        # A generator may refill one buffer for every batch.
        sample = clone_sample(sample)
        self.byte_count += count_bytes(sample)
        if self.byte_count <= MAX_MEMORY_BYTES:
            self._entries.append(sample)
            return
        buffer = io.BytesIO()
        torch.save(sample, buffer)
        start = self._file.seek(0, io.SEEK_END)
        self._entries.append(range(start, start + self._file.write(buffer.getbuffer())))
