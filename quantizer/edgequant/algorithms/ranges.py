"""Alternatives to the default range estimation, which minimizes a tensor's own squared error."""

from collections import defaultdict
from dataclasses import dataclass
from typing import ClassVar

from torch.fx import Node

from ..conversion.state import QuantizationState
from ..numerics.qparams import compute_qparams
from ..statistics.histogram import merge_histograms
from ..statistics.noise_model import DEFAULT_SENSITIVITY_WEIGHT, blend_histogram
from ..statistics.range_estimation import get_max_range
from ..statistics.tensor_statistics import Statistic
from .base import Algorithm, AlgorithmRecord, Statistics


@dataclass(frozen=True)
class SensitivityWeightedRanges(Algorithm):
    """Chooses each range for the least error in the model's outputs: `sum((gradient * error)**2)`.

    Args:
        sensitivity_weight: The fraction of a histogram's mass that follows the squared gradient.
            The rest counts all values equally.
    """

    sensitivity_weight: float = DEFAULT_SENSITIVITY_WEIGHT
    required_statistics: ClassVar[Statistic] = Statistic.SENSITIVITY

    def update_qparams(
        self, state: QuantizationState, statistics: Statistics, record: AlgorithmRecord
    ) -> None:
        members: dict[str, dict[Node, None]] = defaultdict(dict)
        for site, group in state.groups.items():
            if group.is_calibrated and site.tensor in statistics:
                members[group.id][site.tensor] = None
        for group_id, tensors in members.items():
            blends = [blend_histogram(statistics[x], self.sensitivity_weight) for x in tensors]
            # The group's extremes, which include those of its constants, stay as they are.
            state.histograms[group_id].counts = merge_histograms(blends).counts
            record.add_application()


@dataclass(frozen=True)
class MinMaxRanges(Algorithm):
    """Gives each activation a range that clips no observed value."""

    def update_qparams(
        self, state: QuantizationState, statistics: Statistics, record: AlgorithmRecord
    ) -> None:
        for group in dict.fromkeys(state.groups.values()):
            if group.is_calibrated and not group.fixed:
                value_range = get_max_range(state.histograms[group.id], group)
                state.qparams[group.id] = compute_qparams(*value_range, group.scheme)
                record.add_application()
