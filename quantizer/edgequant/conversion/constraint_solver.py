"""Increases scales until they satisfy the backend's limits on rescaling."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.fx import Node

from edgequant_annotators import Activation, Weight
from edgequant_annotators.arguments import get_arguments
from edgequant_annotators.roles import Interval

from ..backend.limits import get_rescale_constraints
from ..graph.nodes import get_constant, get_consumers, is_op, source
from ..numerics.lookup_tables import LookupTable
from ..numerics.qparams import Grid
from ..numerics.weights import split_by_scale
from ..planning.groups import SharedQParamsGroup, Site
from ..planning.logits import MASK_GAP
from .state import QuantizationState

aten = torch.ops.aten
# Kernels round a ratio of scales to a few bits, so each bound has a margin.
_MARGIN = 1.02
# Half of int32, which leaves the accumulator room for the products.
_MAX_BIAS_CODE = 2.0**30
_MIN_RESCALE = 2.0**-30
# A cycle of ops that cannot all be satisfied would increase their scales for ever.
_MAX_ITERATIONS = 8


@dataclass
class Solution:
    """Scales that satisfy the limits.

    Attributes:
        qparams: Those of each static activation group, by group id.
        requantized: Operands that one consumer must read with a larger scale than the others.
        weight_scales: The scales of each weight, by group id.
    """

    qparams: dict[str, Grid]
    requantized: dict[Site, Grid] = field(default_factory=dict)
    weight_scales: dict[str, Tensor] = field(default_factory=dict)


def solve_constraints(state: QuantizationState) -> Solution:
    """Return the scales of `state`, adjusted to its target's limits. `state` is not changed."""
    return _Solver(state).run()


class _Solver:
    def __init__(self, state: QuantizationState) -> None:
        self.state, self.limits = state, state.target.limits
        groups = (group for group in state.groups.values() if group.is_calibrated)
        self.solution = Solution({group.id: state.get_qparams(group) for group in groups})
        self.qparams = self.solution.qparams
        self.use_counts = _count_uses(state)
        self.weight_gains: dict[str, float] = {}

    def run(self) -> Solution:
        static_ops = [node for node, config in self.state.plan.items() if config.is_static]
        for node in static_ops:
            if is_op(node, aten.rsqrt):
                self._limit_rsqrt_output(node)
        # Increasing a shared scale affects earlier ops too.
        for _ in range(_MAX_ITERATIONS):
            previous_qparams = dict(self.qparams)
            for node in static_ops:
                self._constrain_op(node)
            if self.qparams == previous_qparams:
                break
        return self.solution

    def _constrain_op(self, node: Node) -> None:
        config = self.state.plan[node]
        if config.is_fused:
            return
        sites = [Site(x, node) for x in node.all_input_nodes if Site(x, node) in self.state.groups]
        for site in sites:
            written, read = (
                self.state.groups.get(Site(site.tensor)),
                self.state.get_input_group(site),
            )
            if written and read:
                self._constrain_requantization(written, read)
                self._share_narrow_scale(written, read)
        if (output := self.state.get_output_group(node)) is None:
            return
        if config.saturated and is_op(node, aten.add, aten.where):
            self._keep_masks_low([self.state.groups[site] for site in sites], output)
        if weight_site := self.state.find_site(node, Weight):
            self._constrain_layer(node, weight_site, output)
            return
        if config.lookup_table:
            self._limit_table_slope(node, config.lookup_table, output)
        if is_op(node, aten.cumsum, aten.abs):
            self._constrain_requantization(self.state.groups[sites[0]], output)
        arguments = get_arguments(node)
        constraints = [
            ([Site(arguments[name], node) for name in constraint.operands], constraint.bounds)
            for constraint in get_rescale_constraints(node, self.limits)
        ]
        constraints = [c for c in constraints if all(site in self.state.groups for site in c[0])]
        for operands, (_, high) in constraints:
            scales = [self._get_int8_scale(self.state.groups[site]) for site in operands]
            self._increase_scale(output, math.prod(scales) / high)
        for operands, bounds in constraints:
            self._enforce_lower_bound(operands, bounds, output)

    def _enforce_lower_bound(
        self, operands: list[Site], bounds: Interval, output: SharedQParamsGroup
    ) -> None:
        """Increase the smallest operand scale, for this op alone if other ops share it."""
        site, *others = sorted(operands, key=lambda x: self._get_scale(self.state.groups[x]))
        other_scales = math.prod(self._get_scale(self.state.groups[x]) for x in others)
        min_scale = self._get_scale(output) * bounds[0] / other_scales
        group = self.state.groups[site]
        if self.use_counts[group.id] == 1:
            self._increase_scale(group, min_scale)
        elif (qparams := self._with_min_scale(group, min_scale)) != self.qparams[group.id]:
            self.solution.requantized[site] = qparams

    def _constrain_requantization(
        self, before: SharedQParamsGroup, after: SharedQParamsGroup
    ) -> None:
        if bounds := self.limits.plain_rescale:
            self._increase_scale(after, self._get_int8_scale(before) / bounds[1])
            self._increase_scale(before, self._get_scale(after) * bounds[0])

    def _share_narrow_scale(self, written: SharedQParamsGroup, read: SharedQParamsGroup) -> None:
        """Give an int16 result that is only read as int8 the int8 scale.

        The conversion then only shifts the zero point, and compilers merge it into the op.
        """
        qparams, narrow_qparams = self.qparams[written.id], self.qparams[read.id]
        is_free = self.use_counts[written.id] == 1 and not written.fixed
        if is_free and qparams.high > narrow_qparams.high and qparams.scale < narrow_qparams.scale:
            self.qparams[written.id] = replace(qparams, scale=narrow_qparams.scale)

    def _keep_masks_low(self, inputs: list[SharedQParamsGroup], output: SharedQParamsGroup) -> None:
        """Extend the saturating ranges, so that a masked score stays below every real score."""
        for group in inputs:
            histogram = self.state.histograms[group.id]
            abs_max = max(histogram.high, 0.0 if group.fixed else -histogram.low, 0.0)
            for other in (*inputs, output):
                if other.saturates_masks:
                    scale = (2 * abs_max + MASK_GAP) / self.qparams[other.id].high
                    self._increase_scale(other, scale)

    def _limit_table_slope(
        self, node: Node, table: LookupTable, output: SharedQParamsGroup
    ) -> None:
        """The difference between consecutive entries of a lookup table must fit int16."""
        input_qparams = self.qparams[self.state.groups[Site(source(node), node)].id]
        entries = table.evaluate_entries(input_qparams).nan_to_num(0.0)
        entries = entries.clamp(*self.qparams[output.id].float_range)
        producer = self.state.plan.get(source(node))
        # The backend merges consecutive tables, and one segment may then span all the values.
        is_merged = producer is not None and producer.lookup_table is not None
        max_step = entries.max() - entries.min() if is_merged else entries.diff().abs().max()
        is_saturated = float(entries.abs().max()) >= 0.9999 * self.qparams[output.id].abs_max
        if not is_saturated:  # an entry at a pole would saturate with any scale
            self._increase_scale(output, float(max_step) / self.qparams[output.id].high)

    def _limit_rsqrt_output(self, node: Node) -> None:
        """The input of `rsqrt` is at least half its scale, whatever it was in float."""
        output = self.state.get_output_group(node)
        if output is None or output.scheme.power_of_two:
            return
        max_value = (self._get_scale(self.state.groups[Site(source(node), node)]) / 2) ** -0.5
        qparams = self.qparams[output.id]
        if qparams.float_range[1] > max_value:
            self.qparams[output.id] = qparams.scale_by(max_value / qparams.float_range[1])

    def _constrain_layer(self, node: Node, weight_site: Site, output: SharedQParamsGroup) -> None:
        input_site = self.state.find_site(node, Activation)
        assert input_site is not None
        input_qparams = self.qparams[self.state.groups[input_site].id]
        weight, group = self.state.get_weight(weight_site), self.state.groups[weight_site]
        scales = self.solution.weight_scales.get(group.id, weight.scales)
        bias = self.state.get_bias(node)
        bias_max = torch.zeros_like(scales)
        if bias is not None:
            bias_max = bias.float().abs().view(len(scales), -1).amax(1)
        if self.limits.integer_bias:  # a rescaled sum must fit int32 before it is clamped
            max_product = input_qparams.abs_max * self._get_weight_gain(weight_site)
            max_sum = 2 * max_product + 4 * float(bias_max.max())
            self._increase_scale(output, max_sum / _MAX_BIAS_CODE)
        min_scales = bias_max / (input_qparams.scale * _MAX_BIAS_CODE)
        min_scales.clamp_(min=self._get_scale(output) * _MIN_RESCALE / input_qparams.scale)
        scales = group.scheme.round_scale(torch.maximum(scales, min_scales))
        self.solution.weight_scales[group.id] = scales
        if self.limits.layer_rescale:
            max_rescale = input_qparams.scale * float(scales.max())
            self._increase_scale(output, max_rescale / self.limits.layer_rescale)

    def _get_weight_gain(self, site: Site) -> float:
        """Return a bound on a layer's products for inputs of magnitude 1: the largest L1 norm."""
        group, value = self.state.groups[site], get_constant(site.tensor)
        assert value is not None
        if group.id not in self.weight_gains:
            rows = split_by_scale(value, group.scheme, group.axis)
            norms = torch.linalg.vector_norm(rows, 1, 1, dtype=torch.float32)
            self.weight_gains[group.id] = float(norms.max())
        return self.weight_gains[group.id]

    def _get_scale(self, group: SharedQParamsGroup) -> float:
        return self.qparams[group.id].scale

    def _get_int8_scale(self, group: SharedQParamsGroup) -> float:
        """Return the scale of an int8 tensor with the same range."""
        return self._get_scale(group) * 2.0 ** (group.scheme.bits - 8)

    def _with_min_scale(self, group: SharedQParamsGroup, scale: float) -> Grid:
        qparams = self.qparams[group.id]
        if qparams.scale >= scale * _MARGIN:
            return qparams
        return replace(
            qparams, scale=float(group.scheme.round_scale(torch.tensor(scale * _MARGIN**2)))
        )

    def _increase_scale(self, group: SharedQParamsGroup, scale: float) -> None:
        if group.saturates_masks or not group.fixed:  # a kernel's fixed qparams cannot change
            self.qparams[group.id] = self._with_min_scale(group, scale)


def _count_uses(state: QuantizationState) -> Counter[str]:
    """Return how many ops or requantizations read the tensors of each group."""
    counts: Counter[str] = Counter()
    for site, group in state.groups.items():
        if site.consumer is not None:
            counts[group.id] += state.get_input_group(site) is not None
            continue
        reads = [
            (x, state.get_input_group(Site(site.tensor, x))) for x in get_consumers(site.tensor)
        ]
        counts[group.id] += len({read_group or consumer for consumer, read_group in reads})
    return counts
