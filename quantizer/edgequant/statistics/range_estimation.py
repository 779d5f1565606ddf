"""Chooses an activation's qparams from its histogram, for the least expected squared error."""

from typing import NamedTuple

import torch
from torch import Tensor

from edgequant_annotators.roles import Interval

from ..numerics.qparams import Grid, compute_qparams
from ..planning.groups import SharedQParamsGroup
from ..scheme import Scheme
from .histogram import Histogram

MAX_EXTRAPOLATION_FACTOR = 4.0
# Unseen data are modelled as the observed data plus one extrapolated batch, of at most this weight.
_MAX_UNSEEN_WEIGHT = 0.25
# Fewer values show too little of the tails, which are then extended as if they were Gaussian.
_MIN_DENSE_VALUE_COUNT = 2048
_TAIL_DEVIATIONS = 4.0
# Data that were integers once, such as pixels, take at least this many distinct values.
_MIN_LATTICE_VALUES = 32
# int16 has headroom for inputs beyond the calibration data, which this fraction of values use.
_INT16_HEADROOM = 1.5
_HEADROOM_USE_FRACTION = 1e-3


class QuantizationError(NamedTuple):
    """Some qparams, and the energy of each kind of error that they cause."""

    qparams: Grid
    clipping: float
    rounding: float


def estimate_qparams(histogram: Histogram, group: SharedQParamsGroup) -> Grid:
    """Return the qparams with the least clipping and rounding error on unseen data."""
    if group.fixed:
        return compute_qparams(*group.fixed, group.scheme)
    low, high = get_max_range(histogram, group)
    if low < high and histogram.counts.any():
        values, counts = _get_expected_bins(histogram, low, high)
        if group.scheme.bits <= 8:
            low, high = _search_range(values, counts, low, high, group.scheme)
        elif group.lookup_tables:
            low, high = _search_table_range(values, counts, low, high, group)
    if histogram.value_count < _MIN_DENSE_VALUE_COUNT:
        low, high = _extend_tails(histogram, low, high, group.within)
    lattice_qparams = _find_lattice_qparams(histogram, low, high, group)
    return lattice_qparams or compute_qparams(low, high, group.scheme)


def estimate_error(
    histogram: Histogram, qparams: Grid, group: SharedQParamsGroup, coherence: float
) -> float:
    """Return the energy of the error that `qparams` cause; `coherence` scales the rounding part."""
    low, high = max(histogram.low, group.within[0]), min(histogram.high, group.within[1])
    values, counts = histogram.get_bins(low, high)
    clipping = (values - values.clamp(*qparams.float_range)).square()
    interpolation = _compute_interpolation_error(values, qparams.scale, group)
    return float((clipping + interpolation + coherence * qparams.scale**2 / 12) @ counts)


def fit_zero_point(
    histogram: Histogram, scale: float, group: SharedQParamsGroup
) -> QuantizationError:
    """Return the affine qparams with this `scale` that clip least."""
    scheme = group.scheme
    low, high = get_max_range(histogram, group)
    values, counts = _get_expected_bins(histogram, low, high)
    step_count = scheme.high - scheme.low
    starts = -scale * torch.arange(step_count + 1.0, dtype=torch.float64)[:, None]
    clipping = (values - values.clamp(starts, starts + scale * step_count)).square() @ counts
    # Among equals, each end gets headroom in proportion to its magnitude.
    offsets = (clipping == clipping.min()).nonzero().flatten()
    offset = int(offsets[(offsets * (high - low) + step_count * low).abs().argmin()])
    qparams = Grid(scale, scheme.low + offset, scheme.low, scheme.high, scheme.dtype)
    return QuantizationError(qparams, float(clipping[offset]), scale**2 / 12 * float(counts.sum()))


def is_dense(histogram: Histogram) -> bool:
    """Return whether the counts alone determine the qparams: many values, on no lattice."""
    return histogram.distinct_values is None and histogram.value_count >= _MIN_DENSE_VALUE_COUNT


def get_max_range(histogram: Histogram, group: SharedQParamsGroup) -> Interval:
    """Return the range that clips no value that is expected and that a consumer distinguishes."""
    headroom = _INT16_HEADROOM if group.scheme.bits > 8 else 1.0
    low = histogram.low * headroom * compute_extrapolation_factor(histogram.top_negated_minima)
    high = histogram.high * headroom * compute_extrapolation_factor(histogram.top_maxima)
    return min(max(low, group.within[0]), 0.0), max(min(high, group.within[1]), 0.0)


def compute_extrapolation_factor(top_maxima: list[float]) -> float:
    """Return the factor by which unseen data may exceed the observed maximum.

    It is the ratio of the first to the last of `top_maxima`, up to `MAX_EXTRAPOLATION_FACTOR`.
    """
    if not top_maxima or top_maxima[0] <= 0:
        return 1.0
    return top_maxima[0] / max(top_maxima[-1], top_maxima[0] / MAX_EXTRAPOLATION_FACTOR)


def _get_expected_bins(histogram: Histogram, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Return the observed bins, followed by those of one extrapolated batch."""
    values, counts = histogram.get_bins(max(histogram.low, low), min(histogram.high, high))
    factors = torch.where(
        values < 0,
        compute_extrapolation_factor(histogram.top_negated_minima),
        compute_extrapolation_factor(histogram.top_maxima),
    )
    unseen_values = (values * factors).clamp(low, high)
    unseen_counts = counts * min(1 / histogram.batch_count, _MAX_UNSEEN_WEIGHT)
    return torch.cat([values, unseen_values]), torch.cat([counts, unseen_counts])


def _search_range(
    values: Tensor, counts: Tensor, low: float, high: float, scheme: Scheme
) -> Interval:
    """Grid search over fractions of `low` and `high` for the least squared error."""
    fractions = torch.logspace(0, -6, 73, base=2, dtype=torch.float64)
    lows, highs = low * fractions[:, None], high * fractions[None, :]
    clipping_below = (lows - values).clamp(min=0).square() @ counts
    clipping_above = (values - highs.T).clamp(min=0).square() @ counts
    widths = 2 * torch.maximum(-lows, highs) if scheme.symmetric else highs - lows
    rounding = (widths / (scheme.high - scheme.low)).square() / 12 * counts.sum()
    errors = rounding + clipping_below[:, None] + clipping_above[None, :]
    low_index, high_index = divmod(int(errors.argmin()), len(fractions))
    return float(lows[low_index, 0]), float(highs[0, high_index])


def _search_table_range(
    values: Tensor, counts: Tensor, low: float, high: float, group: SharedQParamsGroup
) -> Interval:
    """Trade clipping against the interpolation error of the lookup tables that read the group."""
    fractions = torch.logspace(0, -5, 31, base=2, dtype=torch.float64)
    limits = max(-low, high) * fractions[:, None]
    clipping, headroom_clipping = (
        (x - x.clamp(-limits, limits)).square() for x in (values, values * _INT16_HEADROOM)
    )
    interpolation = _compute_interpolation_error(values, limits / group.scheme.high, group)
    errors = clipping + _HEADROOM_USE_FRACTION * headroom_clipping + interpolation
    limit = float(limits[(errors @ counts).argmin()])
    return max(low, -limit), min(high, limit)


def _compute_interpolation_error(
    values: Tensor, scale: Tensor | float, group: SharedQParamsGroup
) -> Tensor | int:
    return sum(table.compute_input_error(values, scale).square() for table in group.lookup_tables)


def _extend_tails(histogram: Histogram, low: float, high: float, within: Interval) -> Interval:
    """Extend each end that varies between batches to a few standard deviations from the mean."""
    values, counts = histogram.get_bins(histogram.low, histogram.high)
    probabilities = counts / counts.sum().clamp(min=1e-300)
    mean = float(values @ probabilities)
    tail = _TAIL_DEVIATIONS * float((values - mean).square() @ probabilities) ** 0.5
    if _is_random_extreme(histogram.top_negated_minima):
        low = min(low, max(mean - tail, within[0]))
    if _is_random_extreme(histogram.top_maxima):
        high = max(high, min(mean + tail, within[1]))
    return low, high


def _is_random_extreme(top_maxima: list[float]) -> bool:
    """Return whether the maximum varies, unlike that of a constant or a saturating function."""
    return bool(top_maxima) and top_maxima[0] > max(1.01 * top_maxima[-1], 0)


def _find_lattice_qparams(
    histogram: Histogram, low: float, high: float, group: SharedQParamsGroup
) -> Grid | None:
    """Return qparams without rounding error, if all values are multiples of one step."""
    scheme, distinct_values = group.scheme, histogram.distinct_values or set()
    if len(distinct_values) < _MIN_LATTICE_VALUES or scheme.symmetric or scheme.power_of_two:
        return None
    values = torch.tensor(sorted({0.0, histogram.low, histogram.high, *distinct_values})).double()
    first, last = float(values[0]), float(values[-1])
    step_count = round((last - first) / float(values.diff().min()))
    step, code_count = (last - first) / step_count, scheme.high - scheme.low
    is_lattice = float((values / step - (values / step).round()).abs().max()) <= 0.01
    if (
        step_count > code_count
        or not is_lattice
        or first < group.within[0]
        or last > group.within[1]
    ):
        return None
    codes_per_step = max(int(code_count * step / (max(high, last) - min(low, first))), 1)
    headroom = (code_count - step_count * codes_per_step) * step / codes_per_step
    headroom_below = 0.0 if first == 0 else headroom if last == 0 else headroom / 2
    return compute_qparams(first - headroom_below, last + headroom - headroom_below, scheme)
