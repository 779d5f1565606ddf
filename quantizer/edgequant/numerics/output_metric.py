"""The SQNR of the part of a model output that carries information.

The energy of a whole tensor includes mask values, constant offsets and its largest channels, each
of which can hide the error of the rest. `OutputMetric` excludes the first two from the signal, and
splits the output into parts of similar magnitude that are measured separately.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from edgequant_annotators.eligibility import MAX_SCALAR

# Any value below this is a mask.
_MAX_UNCONDITIONAL_MASK = -1e8
# Values below this are a mask if they form a cluster far from the others: BERT adds -10000.
_MAX_ADDITIVE_MASK = -9000.0
_MIN_MASK_GAP_RATIO = 4.0
# Indices form their own part if their RMS is this many times smaller than the largest.
_MIN_PART_RATIO = 4.0
# Values in [0, 1] are probably probabilities, which have one unit, unless this gap separates them.
_MIN_PROBABILITY_GAP_RATIO = 16.0
# An index with fewer unsaturated values, such as a nearly dead ReLU, has no reliable magnitude.
_MIN_ACTIVE_VALUES = 16
# Relative energies below this are float32 rounding.
_FLOAT_NOISE = 1e-12
# A last axis of at least this size may hold logits, whose common offset carries no information.
_MIN_LOGIT_COUNT = 256
_MIN_SAMPLES_FOR_ELEMENT_MEANS = 4


def find_mask_values(output: Tensor) -> Tensor | None:
    """Return where `output` holds a value that stands for infinity, or `None` if nowhere."""
    if not output.numel():
        return None
    low, high = map(float, output.aminmax())
    if low <= _MAX_UNCONDITIONAL_MASK or high >= MAX_SCALAR:
        return (output <= _MAX_UNCONDITIONAL_MASK) | (output >= MAX_SCALAR)
    if not low < -_MIN_MASK_GAP_RATIO * abs(high):
        return None
    is_additive = low <= _MAX_ADDITIVE_MASK
    is_masked = output <= (0.99 * low if is_additive else low)
    others = output[~is_masked]
    if len(others) < 2 or not (is_additive or int(is_masked.sum()) > 1):
        return None
    others_low = float(others.min())
    return is_masked if others_low - low > _MIN_MASK_GAP_RATIO * (high - others_low) else None


@dataclass(frozen=True)
class Partition:
    """An assignment of the indices of one axis to parts."""

    axis: int
    labels: Tensor
    part_count: int

    def sum_parts(self, values: Tensor) -> Tensor:
        totals = _sum_other_axes(values, self.axis).double()
        return totals.new_zeros(self.part_count).index_add_(0, self.labels, totals)


class OutputMetric:
    """Measures one output against its float values.

    Args:
        references: The float model's output on several inputs. They determine the offset and the
            parts.
        dynamic_axes: The axes whose size can vary.
    """

    def __init__(self, references: Sequence[Tensor], dynamic_axes: Collection[int] = ()) -> None:
        references = [torch.atleast_1d(output.float()) for output in references]
        rank = references[0].dim()
        self._static_axes = [axis for axis in range(rank) if axis not in dynamic_axes]
        pooled_axes = set(dynamic_axes)
        if len(references) < _MIN_SAMPLES_FOR_ELEMENT_MEANS:
            pooled_axes.add(0)
        self._estimate_offset(references, sorted(pooled_axes))
        self._logit_axis = self._find_logit_axis(references[0])
        self._partitions = self._find_partitions(references)
        # The signal energy of each part in an average sample.
        energies = [self.measure(output, output)[:, 0] for output in references]
        self._mean_signal = torch.stack(energies).mean(0).clamp(min=1e-30)

    def measure(self, expected: Tensor, actual: Tensor) -> Tensor:
        """Return a row for each part: its signal energy, its noise energy and its value count.

        A changed shape or a NaN in `actual` gives infinite noise.
        """
        expected, actual = (torch.atleast_1d(x.float()) for x in (expected, actual))
        signal, is_valid = self._extract_signal(expected)
        if actual.shape == expected.shape:
            error = _compute_error(expected, actual, is_valid)
        else:
            error = torch.full_like(expected, math.nan)
        terms = (signal.square(), error.square(), is_valid.expand_as(expected).float())
        blocks = [torch.stack([term.sum() for term in terms]).double()[None]]
        if (axis := self._logit_axis) is not None:
            centred = (_subtract_mean(x, is_valid, axis).square().sum() for x in (signal, error))
            blocks.append(torch.stack([*centred, terms[2].sum()]).double()[None])
        for partition in self._partitions:
            blocks.append(torch.stack([partition.sum_parts(term) for term in terms], dim=1))
        return torch.cat(blocks).nan_to_num(math.inf, math.inf).cpu()

    def scale_direction(self, expected: Tensor, signs: Tensor) -> Tensor:
        """Return a `d` for which `(d * error).sum() ** 2` is the noise ratio on average."""
        return signs * self.compute_error_weights(expected)

    def compute_error_weights(self, expected: Tensor) -> Tensor:
        """Return `w` such that `sum((w * error) ** 2)` is about the worst part's noise ratio."""
        output = torch.atleast_1d(expected.float())
        inverse_norms = self._mean_signal.rsqrt().to(output)
        offset = 1 if self._logit_axis is None else 2
        weights = inverse_norms[:offset].max().expand_as(output)
        for partition in self._partitions:
            by_index = inverse_norms[offset + partition.labels]
            weights = weights.maximum(by_index.view(-1, *[1] * (output.dim() - partition.axis - 1)))
            offset += partition.part_count
        signal, is_valid = self._extract_signal(output)
        # The error of a much larger sample counts relative to that sample's own signal.
        relative_size = signal.norm() * inverse_norms[0]
        scaled: Tensor = weights * is_valid / (relative_size / 2).clamp(min=1)
        return scaled.reshape(expected.shape)

    def _estimate_offset(self, references: list[Tensor], pooled_axes: list[int]) -> None:
        """Estimate the part of each element that does not depend on the input: its mean."""
        total = count = references[0].new_zeros((), dtype=torch.float64)
        for output in references:
            is_valid = _find_valid_values(output).expand_as(output)
            values, counts = output.where(is_valid, 0).double(), is_valid.double()
            if pooled_axes:
                values, counts = values.sum(pooled_axes, True), counts.sum(pooled_axes, True)
            total, count = total + values, count + counts
        self._offset = (total / count).where(count > 1, 0).float()
        # Bessel's correction: the mean was estimated from the same samples.
        self._correction = (count / (count - 1)).where(count > 1, 1).sqrt().float()
        variation = sum(float(self._extract_signal(output)[0].norm()) ** 2 for output in references)
        if variation <= _FLOAT_NOISE * float((self._offset.square() * count).sum()):
            self._offset = torch.zeros_like(self._offset)  # a constant has only its offset
            self._correction = torch.ones_like(self._correction)

    def _extract_signal(self, expected: Tensor) -> tuple[Tensor, Tensor]:
        is_valid = _find_valid_values(expected)
        return ((expected - self._offset) * self._correction).where(is_valid, 0), is_valid

    def _find_logit_axis(self, output: Tensor) -> int | None:
        """Return the axis of logits or log-probabilities, along which only differences matter."""
        if not output.numel():
            return None
        axes = [axis for axis in range(output.dim()) if output.shape[axis] > 1]
        if output.dim() <= 3 and output.shape[-1] >= _MIN_LOGIT_COUNT:
            axes = [output.dim() - 1]
        else:
            axes = [a for a in axes if output.max() <= 0 and _is_distribution(output.exp(), a)]
        signal, is_valid = self._extract_signal(output)
        min_norm = _FLOAT_NOISE**0.5 * float(signal.norm())
        return next(
            (a for a in axes if _subtract_mean(signal, is_valid, a).norm() > min_norm), None
        )

    def _find_partitions(self, references: list[Tensor]) -> list[Partition]:
        references = [output for output in references if output.numel()]
        axes = [
            axis
            for axis in self._static_axes
            if references and references[0].shape[axis] > 1
            if not _is_distribution(references[0], axis)
        ]
        energies: dict[int, list[Tensor]] = {axis: [] for axis in axes}
        for output in references:
            squares = self._extract_signal(output)[0].square_()
            for axis in axes:
                values_per_index = output.numel() / output.shape[axis]
                energies[axis].append(_sum_other_axes(squares, axis) / values_per_index)
        partitions = (_partition_axis(references, torch.stack(energies[a]), a) for a in axes)
        return [partition for partition in partitions if partition.part_count > 1]


def _partition_axis(references: list[Tensor], energies: Tensor, axis: int) -> Partition:
    """Group the indices of `axis` by `energies`, their mean square in each sample."""
    energy = energies.mean(0)
    # Only an index that is large in most samples can hide the others; a sparse one does not.
    typical_energy = torch.minimum(energy, 2 * energies.median(0).values)
    values_per_index = sum(output.numel() for output in references) / len(energy)
    # The magnitudes of few values differ by chance.
    energy_ratio = (_MIN_PART_RATIO * (1 + 8 / values_per_index)) ** 2
    labels = torch.zeros_like(energy, dtype=torch.long)
    if not (energy * energy_ratio < typical_energy.max()).any():
        return Partition(axis, labels, 1)

    rows = [output.movedim(axis, 0).reshape(len(energy), -1) for output in references]
    low = torch.stack([values.amin(1) for values in rows]).amin(0)
    high = torch.stack([values.amax(1) for values in rows]).amax(0)
    is_active = (((values > low[:, None]) & (values < high[:, None])) for values in rows)
    active_count = torch.stack([flags.sum(1) for flags in is_active]).sum(0)
    remaining = active_count >= min(_MIN_ACTIVE_VALUES, values_per_index / 2 - 2)
    remaining &= energy > _FLOAT_NOISE * torch.maximum(energy.max(), high.square())

    part_count, current = 1, torch.ones_like(remaining)
    while True:
        smaller = remaining & (energy * energy_ratio < typical_energy[current].max())
        if not smaller.any():
            break
        if low[current].min() >= 0 and high[current].max() <= 1:
            gap = energy[current & ~smaller & remaining].amin() / energy[smaller].max()
            if not gap > _MIN_PROBABILITY_GAP_RATIO**2:
                break
        labels[smaller] = part_count
        part_count, current, remaining = part_count + 1, smaller, smaller
    return Partition(axis, labels, part_count)


def _find_valid_values(output: Tensor) -> Tensor:
    is_masked = find_mask_values(output)
    return output.new_ones((), dtype=torch.bool) if is_masked is None else ~is_masked


def _compute_error(expected: Tensor, actual: Tensor, is_valid: Tensor) -> Tensor:
    """Return `actual - expected`. A mask value only has to stay beyond all other values."""
    if not is_valid.dim():
        return actual - expected
    others = expected[is_valid]
    low, high = map(float, others.aminmax()) if len(others) else (0.0, 0.0)
    intrusion = torch.where(expected < 0, actual - low, high - actual).clamp(min=0)
    return torch.where(is_valid, actual - expected, intrusion)


def _subtract_mean(values: Tensor, is_valid: Tensor, axis: int) -> Tensor:
    count = is_valid.expand_as(values).sum(axis, keepdim=True).clamp(min=1)
    return (values - values.sum(axis, keepdim=True) / count).where(is_valid, 0)


def _sum_other_axes(values: Tensor, axis: int) -> Tensor:
    other_axes = [other for other in range(values.dim()) if other != axis]
    return values.sum(other_axes) if other_axes else values


def _is_distribution(output: Tensor, axis: int) -> bool:
    """Return whether the values along `axis` are probabilities that sum to 1."""
    return bool(output.min() >= 0) and bool(((output.sum(axis) - 1).abs() < 0.01).all())
