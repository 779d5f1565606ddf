"""The distribution of a tensor's values, in constant memory."""

import heapq
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from edgequant_annotators.eligibility import MAX_SCALAR

# A bin is a float32 without the low bits of its mantissa. Bins are therefore 3% wide at every
# magnitude and never move, so histograms add up over batches and ranks.
_DROPPED_BITS = 18
_BIN_COUNT = 2 ** (32 - _DROPPED_BITS)
_MAX_VALUES_PER_BATCH = 2**15
_EXTREME_COUNT = 4
_MAX_DISTINCT_VALUES = 256


class Histogram:
    """Counts a tensor's values over many batches, without its mask values.

    Attributes:
        top_maxima: The largest per-batch maxima, in descending order.
        top_negated_minima: Likewise for the minima, negated.
        counts: The count, or the total weight, of each bin.
        batch_count: The number of batches.
        value_count: The number of values.
        distinct_values: The values themselves, or `None` once there are too many.
    """

    def __init__(self) -> None:
        self.top_maxima: list[float] = []
        self.top_negated_minima: list[float] = []
        self.counts = torch.zeros(_BIN_COUNT)
        self.batch_count = self.value_count = 0
        self.distinct_values: set[float] | None = set()

    @property
    def low(self) -> float:
        return -max(self.top_negated_minima, default=-math.inf)

    @property
    def high(self) -> float:
        return max(self.top_maxima, default=-math.inf)

    def add_batch(self, tensor: Tensor, weights: Tensor | None = None) -> None:
        """Count the values of `tensor`, each once or by its entry in `weights`."""
        self.batch_count += 1
        values = flatten_in_memory_order(tensor.detach(), tensor)
        if not values.numel():
            return
        if weights is not None:
            weights = flatten_in_memory_order(weights.expand_as(tensor), tensor)
        low, high = map(float, values.aminmax())
        if not -MAX_SCALAR < low <= high < MAX_SCALAR:
            is_finite = values.float().abs() < MAX_SCALAR
            self.add_batch(values[is_finite], None if weights is None else weights[is_finite])
            return
        self._record_extremes([-low], [high])
        self.value_count += len(values)

        indices = get_strided_indices(len(values), _MAX_VALUES_PER_BATCH, self.batch_count)
        values = values[indices].float().contiguous()
        # Most tensors have too many distinct values in a small part already, which sorts quickly.
        for part in (values[: 8 * _MAX_DISTINCT_VALUES], values):
            if self.distinct_values is not None:
                self._record_distinct_values(part.unique()[: _MAX_DISTINCT_VALUES + 1].tolist())
        bins = (values.view(torch.int32) >> _DROPPED_BITS) & (_BIN_COUNT - 1)
        counts = torch.bincount(bins, None if weights is None else weights[indices], _BIN_COUNT)
        self.counts.add_(counts.cpu(), alpha=indices.step)

    def get_bins(self, low: float, high: float) -> tuple[Tensor, Tensor]:
        """Return the centre, clamped to `low` and `high`, and the count of each non-empty bin.

        The bin of 0 has a count of 0, since 0 is always represented exactly.
        """
        bins = self.counts.nonzero().flatten()
        centres = (bins << _DROPPED_BITS | 1 << (_DROPPED_BITS - 1)).to(torch.int32)
        values = centres.view(torch.float32).double().clamp(low, high)
        return values, self.counts[bins].double() * (values.abs() > 1e-30)

    def _record_extremes(self, negated_minima: list[float], maxima: list[float]) -> None:
        negated_minima = self.top_negated_minima + negated_minima
        self.top_negated_minima = heapq.nlargest(_EXTREME_COUNT, negated_minima)
        self.top_maxima = heapq.nlargest(_EXTREME_COUNT, self.top_maxima + maxima)

    def _record_distinct_values(self, values: Iterable[float] | None) -> None:
        if self.distinct_values is None or values is None:
            self.distinct_values = None
            return
        union = self.distinct_values.union(values)
        self.distinct_values = union if len(union) <= _MAX_DISTINCT_VALUES else None


def merge_histograms(histograms: Sequence[Histogram]) -> Histogram:
    """Return a new histogram of all the values in `histograms`."""
    merged = Histogram()
    for histogram in histograms:
        merged._record_extremes(histogram.top_negated_minima, histogram.top_maxima)
        merged._record_distinct_values(histogram.distinct_values)
        merged.counts += histogram.counts
        merged.batch_count += histogram.batch_count
        merged.value_count += histogram.value_count
    return merged


def flatten_in_memory_order(tensor: Tensor, like: Tensor) -> Tensor:
    """Flatten `tensor` in the order in which `like` needs no copy, if that is channels-last."""
    if like.dim() == 4 and not like.is_contiguous():
        tensor = tensor.permute(0, 2, 3, 1)
    return tensor.reshape(-1)


def get_strided_indices(size: int, max_count: int, batch_index: int) -> slice:
    """Return at most `max_count` of `size` indices, with another offset for each `batch_index`.

    The stride is coprime to `size`, so that the indices cover all channels and columns.
    """
    stride = max(math.ceil(size / max_count), 1)
    while size and math.gcd(stride, size) > 1:
        stride += 1
    return slice(batch_index % stride, None, stride)
