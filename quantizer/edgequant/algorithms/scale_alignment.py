"""Scale alignment: additions without rounding error."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from edgequant_annotators.op_categories import ADDITIVE_OPS

from ..conversion.state import QuantizationState
from ..graph.nodes import get_constant, is_op
from ..planning.groups import SharedQParamsGroup, Site
from ..statistics.range_estimation import QuantizationError, fit_zero_point, is_dense
from .base import Algorithm, AlgorithmRecord, Statistics

# The candidates for the scale of a sum, as multiples of its own best scale.
_SCALE_FACTORS = [2 ** (eighths / 8) for eighths in range(-4, 7)]


@dataclass(frozen=True)
class ScaleAlignment(Algorithm):
    """Makes the scale of each addend an integer multiple of the sum's, so that adding is exact.

    Sums are visited from the noisiest, and aligned where that lowers the total error of the three
    tensors.

    Args:
        max_multiple: The largest ratio of an addend's scale to the sum's.
        min_gain: The fraction by which the error must fall. Histograms are only a sample.
    """

    max_multiple: int = 4
    min_gain: float = 0.05

    def update_qparams(
        self, state: QuantizationState, statistics: Statistics, record: AlgorithmRecord
    ) -> None:
        ratio = state.target.capabilities.aligned_scale_ratio
        aligner = _Aligner(state, [k * ratio for k in range(1, self.max_multiple + 1)])
        for result, *addends in sorted(
            _find_sums(state), key=lambda x: -aligner.get_rounding(x[0])
        ):
            if aligner.align_sum(result, addends, self.min_gain):
                record.add_application()
            else:
                record.add_skip("alignment would not lower the error")


class _Aligner:
    def __init__(self, state: QuantizationState, multiples: list[float]) -> None:
        self.state, self.multiples = state, multiples
        self.fixed_groups: set[SharedQParamsGroup] = set()
        self._errors: dict[tuple[str, float], QuantizationError] = {}

    def get_rounding(self, group: SharedQParamsGroup) -> float:
        return self._fit_scale(group, self.state.get_qparams(group).scale).rounding

    def align_sum(
        self, result: SharedQParamsGroup, addends: list[SharedQParamsGroup], min_gain: float
    ) -> bool:
        scales = {group: self.state.get_qparams(group).scale for group in (result, *addends)}
        current_error = sum(self._get_error(group, scale) for group, scale in scales.items())
        if result in self.fixed_groups:  # it keeps its clipping, but can still lose its rounding
            current_error += self.get_rounding(result)
        candidates = [scales[result] * factor for factor in _SCALE_FACTORS]
        candidates += [scales[group] / multiple for group in addends for multiple in self.multiples]
        error, best_scales = min(self._try_scale(result, addends, scale) for scale in candidates)
        if not error < (1 - min_gain) * current_error:
            return False
        for group, scale in zip(scales, best_scales, strict=True):
            if group not in self.fixed_groups:
                self.state.qparams[group.id] = self._fit_scale(group, scale).qparams
                self.fixed_groups.add(group)
        return True

    def _try_scale(
        self, result: SharedQParamsGroup, addends: list[SharedQParamsGroup], scale: float
    ) -> tuple[float, list[float]]:
        """Return the least total error if the sum has this `scale`, and the three scales."""
        total_error, scales = self._get_error(result, scale, is_exact=True), [scale]
        for group in addends:
            error, best = min(
                (self._get_error(group, scale * k), scale * k) for k in self.multiples
            )
            total_error += error
            scales.append(best)
        return total_error, scales

    def _get_error(self, group: SharedQParamsGroup, scale: float, is_exact: bool = False) -> float:
        if group in self.fixed_groups:
            return 0.0 if math.isclose(scale, self.state.qparams[group.id].scale) else math.inf
        error = self._fit_scale(group, scale)
        return error.clipping if is_exact else error.clipping + error.rounding

    def _fit_scale(self, group: SharedQParamsGroup, scale: float) -> QuantizationError:
        if (key := (group.id, scale)) not in self._errors:
            self._errors[key] = fit_zero_point(self.state.histograms[group.id], scale, group)
        return self._errors[key]


def _find_sums(state: QuantizationState) -> Iterator[list[SharedQParamsGroup]]:
    """Yield the groups of each sum and its addends, where all three scales are free."""
    for node in state.plan:
        addends = node.all_input_nodes
        if not is_op(node, *ADDITIVE_OPS) or node.kwargs or len(addends) != 2:
            continue
        groups = [state.get_output_group(node), *(state.groups.get(Site(x, node)) for x in addends)]
        free_groups = [group for group in groups if group and _has_free_scale(state, group)]
        if len(set(free_groups)) == 3 and all(get_constant(x) is None for x in addends):
            yield free_groups


def _has_free_scale(state: QuantizationState, group: SharedQParamsGroup) -> bool:
    scheme = group.scheme
    if group.fixed or scheme.symmetric or scheme.power_of_two or scheme.bits > 8:
        return False
    return group.is_calibrated and is_dense(state.histograms[group.id])
