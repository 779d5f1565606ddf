"""Divides the calibration data into samples to fit on and samples to validate on.

The algorithms work on a bounded number of samples. So that every batch still counts, the float
model runs on all of them, and those with the largest activations join the samples to fit on.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..backend.target import Target
from ..data.samples import MAX_MEMORY_BYTES, SampleStore, count_bytes
from ..data.sequences import SEQUENCE_START, SequenceStart
from ..evaluation.evaluator import HELD_OUT, ValidationSet
from ..evaluation.simulator import Simulator
from ..graph.buffers import get_mutable_buffers, snapshot_buffers
from ..graph.causal_attention import find_causal_attention
from ..graph.nodes import count_elements, is_float
from ..planning.half_precision import find_half_precision_format
from ..program.inputs import Sample, get_input_specs
from ..statistics.collector import FitSample
from ..utils.distributed import gather_from_all_ranks
from .dynamic_sizes import create_extreme_samples
from .range_scanner import MAX_EXTREME_COUNT, RangeScanner

MAX_SAMPLE_COUNT = 128
_MIN_SAMPLE_COUNT = 8
_HOLD_OUT_INTERVAL = 4
# The samples to fit on have about this many activations in all, but are at least this many.
_FIT_ELEMENT_BUDGET, _MIN_FIT_COUNT = 10**8, 24
_MAX_HELD_OUT_WINDOWS = 4
_MAX_REFERENCE_COUNT = 16
# The last quarter of a sequence of at least this length is judged apart, since errors accumulate.
_MIN_LONG_SEQUENCE_LENGTH = 64


@dataclass(frozen=True)
class CalibrationSplit:
    """The samples to fit on, and those to validate on.

    Attributes:
        fit_samples: For the statistics and the algorithms.
        validation_sets: The held-out samples first, then those at extreme dynamic sizes.
        is_overlapping: Whether there is only one distinct batch, which then serves for both.
    """

    fit_samples: list[FitSample]
    validation_sets: list[ValidationSet]
    is_overlapping: bool


def split_samples(
    module: GraphModule,
    reference: GraphModule,
    store: SampleStore,
    target: Target,
    on_progress: Callable[[float], object],
) -> CalibrationSplit:
    """Run the rewritten graph `module` on every batch, and choose the samples for each purpose."""
    fit_indices, held_out = choose_indices(reference, store)
    record_all = find_half_precision_format(target) is not None
    is_overlapping = fit_indices == held_out
    scanner = RangeScanner(module, record_all)
    if find_causal_attention(reference.graph):
        if record_all:
            scanner.scan_samples(store, set(), on_progress)
        return _split_text_windows(store, fit_indices, held_out)
    ranges = scanner.scan_samples(store, {*fit_indices, *held_out}, on_progress)
    fit_indices = _limit_fit_work(module, fit_indices)
    fit_maxima = torch.stack([ranges[index] for index in fit_indices]).amax(0)
    extremes = scanner.find_extremes(fit_maxima)
    medians = torch.stack([ranges[index] for index in (*fit_indices, *held_out)]).median(0).values
    outliers = [
        i
        for i in sorted({*fit_indices, *held_out, *extremes})
        if scanner.is_outlier(ranges[i], medians)
    ]
    if set(outliers).issuperset(held_out):
        outliers = []

    usual = [index for index in held_out if index not in outliers]
    references = [index for index in fit_indices if index not in outliers][:_MAX_REFERENCE_COUNT]
    validation_sets = create_validation_sets(
        reference, store, usual, references, outliers[:MAX_EXTREME_COUNT]
    )
    fit_samples = _attach_buffers(reference, store, sorted({*fit_indices, *extremes}))
    for resized in validation_sets[1:]:
        scanner = RangeScanner(module, record_all)
        scanner.scan_samples(resized.samples, set(), lambda fraction: None)
        fit_samples += [
            FitSample(resized.samples[i]) for i in scanner.find_extremes(fit_maxima)[:2]
        ]
    return CalibrationSplit(fit_samples, validation_sets, is_overlapping)


def _split_text_windows(
    store: SampleStore, fit_indices: list[int], held_out: list[int]
) -> CalibrationSplit:
    """Each window of a decoder holds many positions, so few are held out and none is an outlier."""
    kept = held_out[:: math.ceil(len(held_out) / _MAX_HELD_OUT_WINDOWS)]
    unused = [index for index in held_out if index not in kept]
    samples = [FitSample(store[index]) for index in fit_indices + unused]
    random.Random(0).shuffle(samples)  # the statistics use only the first ones
    return CalibrationSplit(
        samples, [ValidationSet(store, {HELD_OUT: kept})], fit_indices == held_out
    )


def choose_indices(reference: GraphModule, store: SampleStore) -> tuple[list[int], list[int]]:
    """Return the indices to fit on and those to hold out, from an even draw of the whole store."""
    sample_bytes = store.byte_count // len(store)
    if any(len(sequence) > 1 for sequence in store.sequences):
        sample_bytes += count_bytes(get_mutable_buffers(reference).values())
    count = min(max(MAX_MEMORY_BYTES // max(sample_bytes, 1), _MIN_SAMPLE_COUNT), MAX_SAMPLE_COUNT)
    indices = sorted(random.Random(0).sample(range(len(store)), min(count, len(store))))
    is_stateless = not get_mutable_buffers(reference)
    if len(indices) == 1 or (
        is_stateless and all(_is_same_sample(store[0], store[i]) for i in indices)
    ):
        return [0], [0]
    held_out = indices[1::_HOLD_OUT_INTERVAL]
    return [index for index in indices if index not in held_out], held_out


def _limit_fit_work(module: GraphModule, indices: list[int]) -> list[int]:
    """Return fewer of `indices` for a large model, where each sample has many values to fit on."""
    ops = (x for x in module.graph.nodes if x.op == "call_function" and is_float(x))
    count = max(_FIT_ELEMENT_BUDGET // max(sum(map(count_elements, ops)), 1), _MIN_FIT_COUNT)
    return sorted(random.Random(0).sample(indices, min(count, len(indices))))


def create_validation_sets(
    reference: GraphModule,
    store: SampleStore,
    held_out: Sequence[int],
    reference_indices: Sequence[int] = (),
    outliers: Sequence[int] = (),
) -> list[ValidationSet]:
    """Return the validation set of the held-out samples, and one for each extreme of the sizes."""
    subsets = {HELD_OUT: held_out, "the largest samples": outliers}
    if get_mutable_buffers(reference):
        long_sequences = [x for x in store.sequences if len(x) >= _MIN_LONG_SEQUENCE_LENGTH]
        late_steps = [i for x in long_sequences for i in x[-1 : -len(x) // 4 : -(len(x) // 64)]]
        count = min(len(late_steps), len(held_out))
        subsets["the last steps of long sequences"] = random.Random(0).sample(late_steps, count)
    subsets = {name: indices for name, indices in subsets.items() if indices}
    validation_sets = [ValidationSet(store, subsets, reference_indices, outliers)]
    sources = [store[index] for index in (*held_out, *reference_indices)]
    for description, samples in create_extreme_samples(reference, sources):
        validation_sets.append(ValidationSet(samples, {description: range(len(samples))}))
    return validation_sets


def pool_across_ranks(reference: GraphModule, store: SampleStore) -> SampleStore:
    """Return the same samples on every rank: those that matter of each rank's own."""
    items: list[Sample | SequenceStart] = []
    if get_mutable_buffers(reference):
        step_count = max(MAX_MEMORY_BYTES * len(store) // max(store.byte_count, 1), 1)
        for sequence in (x for x in store.sequences if x.start < step_count):
            items += [SEQUENCE_START, *(store[index] for index in sequence if index < step_count)]
    else:
        fit_indices, held_out = choose_indices(reference, store)
        scanner = RangeScanner(reference)
        ranges = scanner.scan_samples(store, set(fit_indices), lambda fraction: None)
        extremes = scanner.find_extremes(torch.stack([ranges[i] for i in fit_indices]).amax(0))
        items = [store[index] for index in sorted({*fit_indices, *held_out, *extremes})]
    devices = [spec.device if spec else None for spec in get_input_specs(reference.graph)]
    shards = gather_from_all_ranks(
        [_move_item(item, [torch.device("cpu")] * len(devices)) for item in items]
    )
    return SampleStore(_move_item(item, devices) for shard in shards for item in shard)


def _move_item(
    item: Sample | SequenceStart, devices: Sequence[torch.device | None]
) -> Sample | SequenceStart:
    if isinstance(item, SequenceStart):
        return item
    return [
        x.to(device) if isinstance(x, Tensor) else x
        for x, device in zip(item, devices, strict=True)
    ]


def _is_same_sample(first: Sample, second: Sample) -> bool:
    return all(
        torch.equal(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a == b
        for a, b in zip(first, second, strict=True)
    )


@torch.no_grad()
def _attach_buffers(
    reference: GraphModule, store: SampleStore, indices: Sequence[int]
) -> list[FitSample]:
    """Give each sample the float model's state after the earlier steps of its sequence."""
    if not get_mutable_buffers(reference):
        return [FitSample(store[index]) for index in indices]
    simulator, samples = Simulator(reference), []
    starts = {sequence.start for sequence in store.sequences} - store.initial_states.keys()
    for index, sample in simulator.iterate_steps(store, indices):
        samples.append(
            FitSample(store[index], {} if index in starts else snapshot_buffers(reference))
        )
        simulator.run(sample)
    return samples
