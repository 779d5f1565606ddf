"""Samples at the least and the greatest dynamic sizes, made from the calibration data."""

import itertools
import logging
import math
import random
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..data.samples import SampleStore
from ..data.sequences import SEQUENCE_START
from ..evaluation.evaluator import OutputRecorder
from ..program.inputs import UNBOUNDED, InputSpecs, Sample, get_input_specs

logger = logging.getLogger("edgequant.pipeline")

# Large samples take long to run, and have enough values in fewer of them.
_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 4, 16
_ELEMENT_BUDGET_IN_SAMPLES = 64


def create_extreme_samples(
    reference: GraphModule, samples: Sequence[Sample]
) -> Iterator[tuple[str, SampleStore]]:
    """Yield a description and some samples for each end of the declared range of sizes.

    A smaller sample is a slice of a real one, and a larger one is a concatenation of several. An
    end on which the float model itself fails, or that is unbounded, is skipped.
    """
    specs = get_input_specs(reference.graph)
    if not any(spec and None in spec.shape for spec in specs):
        return
    generator = random.Random(0)
    for end, description in enumerate(("the least dynamic sizes", "the greatest dynamic sizes")):
        shapes = _get_extreme_shapes(specs, samples[0], end)
        if shapes == _get_shapes(samples[0]) and all(_get_shapes(x) == shapes for x in samples):
            continue
        growth = sum(map(math.prod, shapes)) / max(sum(map(math.prod, _get_shapes(samples[0]))), 1)
        count = min(
            max(int(_ELEMENT_BUDGET_IN_SAMPLES / growth), _MIN_SAMPLE_COUNT), _MAX_SAMPLE_COUNT
        )
        resized = (_resize_sample(samples, shapes, generator.getrandbits(32)) for _ in range(count))
        store = SampleStore(itertools.chain.from_iterable((SEQUENCE_START, x) for x in resized))
        if _is_runnable(reference, store):
            yield description, store
        else:
            logger.warning(
                "The float model does not run at %s, so they are not checked.", description
            )


def _get_shapes(sample: Sample) -> list[tuple[int, ...]]:
    return [tuple(x.shape) if isinstance(x, Tensor) else () for x in sample]


def _get_extreme_shapes(specs: InputSpecs, sample: Sample, end: int) -> list[tuple[int, ...]]:
    shapes = []
    for spec, shape in zip(specs, _get_shapes(sample), strict=True):
        pairs = zip(spec.bounds if spec else (), shape, strict=True)
        shapes.append(
            tuple(size if bounds[end] == UNBOUNDED else bounds[end] for bounds, size in pairs)
        )
    return shapes


def _resize_sample(
    samples: Sequence[Sample], shapes: Sequence[tuple[int, ...]], seed: int
) -> Sample:
    resized: Sample = []
    for index, shape in enumerate(shapes):
        # With one seed, all inputs are made from the same samples, so tokens keep their masks.
        generator, column = random.Random(seed), [sample[index] for sample in samples]
        tensors = [x for x in column if isinstance(x, Tensor)]
        resized.append(
            _tile_tensors(tensors, shape, generator).contiguous() if tensors else column[0]
        )
    return resized


def _tile_tensors(
    tensors: Sequence[Tensor], shape: Sequence[int], generator: random.Random, axis: int = 0
) -> Tensor:
    """Return a tensor with the sizes of `shape` from `axis` on, made of randomly chosen tensors."""
    if axis == len(shape):
        return generator.choice(tensors)
    chunks = [_tile_tensors(tensors, shape, generator, axis + 1)]
    while sum(chunk.shape[axis] for chunk in chunks) < shape[axis]:
        chunks.append(_tile_tensors(tensors, shape, generator, axis + 1))
    for earlier_axis in range(axis):
        size = min(chunk.shape[earlier_axis] for chunk in chunks)
        chunks = [chunk.narrow(earlier_axis, 0, size) for chunk in chunks]
    return torch.cat(chunks, axis).narrow(axis, 0, shape[axis])


def _is_runnable(reference: GraphModule, samples: SampleStore) -> bool:
    recorder = OutputRecorder(reference)
    try:
        steps = recorder.simulator.iterate_steps(samples, range(len(samples)))
        outputs = (
            x for _, sample in steps for x in recorder.record_sample(sample).tensors.values()
        )
        return not [output for output in outputs if output.isnan().any()]
    except torch.OutOfMemoryError:
        raise
    except RuntimeError, IndexError:
        return False
