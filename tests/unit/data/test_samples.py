import itertools

import pytest
import torch

from edgequant import SEQUENCE_START, EdgequantError
from edgequant.data import samples


def test_batches_beyond_the_memory_limit_are_read_back_from_disk(monkeypatch):
    monkeypatch.setattr(samples, "MAX_MEMORY_BYTES", 100)
    data = torch.randn(20, 8).bfloat16()
    store = samples.SampleStore([row, 3] for row in data)
    assert torch.equal(
        torch.stack([store[index][0] for index in reversed(range(20))]), data.flip(0)
    )
    assert store[19][1] == 3


def test_a_reused_buffer_is_copied():
    buffer = torch.zeros(1)
    store = samples.SampleStore([buffer.add_(1)] for _ in range(3))
    assert [float(store[index][0]) for index in range(3)] == [1, 2, 3]


def test_markers_divide_the_sequences():
    step = [torch.zeros(1)]
    store = samples.SampleStore([step, SEQUENCE_START, SEQUENCE_START, step, step, SEQUENCE_START])
    assert store.sequences == [range(1), range(1, 3)]


def test_an_endless_generator_is_refused():
    with pytest.raises(EdgequantError, match="100,000 batches"):
        samples.SampleStore(itertools.repeat([torch.zeros(1)]))
