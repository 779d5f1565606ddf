"""Chooses the per-channel factors of each region by the noise that they are predicted to remove."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.fx import Node

from edgequant_annotators.op_categories import ADDITIVE_OPS

from ...graph.layers import Layer, count_multiply_adds
from ...graph.nodes import count_elements, get_constant, get_dtype, get_producer, is_op
from ...planning.groups import assign_groups
from ...statistics.noise_model import NoiseModel, predict_weight_noise
from ...statistics.tensor_statistics import ChannelStatistics, Statistic
from ..base import Algorithm, AlgorithmRecord, GraphContext
from .regions import GATED_ACTIVATIONS, Region, find_regions
from .rescale import get_scalable_layer, rescale_region

aten = torch.ops.aten
# These quantized ops may get their operand back at its old scale, through a multiplication.
_UNSCALED_CONSUMERS = (aten.sigmoid, aten.hardsigmoid, *ADDITIVE_OPS)
# Factors are 255 / k for an integer k, so that their inverses are exact in int8.
_FACTOR_LEVELS = 255
# An elementwise op takes about as long as this many multiply-adds for each element.
_ELEMENTWISE_COST = 12
# The noise ratio that added ops must remove for each unit of relative latency: in general, where
# the region causes much of all the noise, and among integer ops, where they are slow.
_NOISE_PER_LATENCY, _DOMINANT_NOISE_PER_LATENCY, _INTEGER_NOISE_PER_LATENCY = 0.5, 0.1, 2.0
# The fraction of the noise that may remain, with and without an activation in the region.
_MAX_NOISE_FRACTION, _MAX_LINEAR_NOISE_FRACTION = 0.75, 0.9


@dataclass(frozen=True)
class Equalization(Algorithm):
    """Scales channels so that one range fits them all (Nagel et al., 2019, arXiv:1906.04721).

    A channel with a fraction `r` of the tensor's range is multiplied by `r ** -strength`, and its
    consumers divide by the same factor. Regions extend through ReLU, pools, gates and residual
    sums. Without an activation, channels are also negated so that all are skewed the same way.
    Ahead of a transformer's linears this is SmoothQuant (Xiao et al., 2022, arXiv:2211.10438).

    Args:
        strengths: The exponents to try for each region.
        noise_threshold: Factors that do not fold into layers need multiplications. They are added
            only if the model's predicted noise, relative to its signal, exceeds this.
    """

    strengths: tuple[float, ...] = (0.25, 0.5, 0.75, 1.0)
    noise_threshold: float = 1 / 300
    required_statistics: ClassVar[Statistic] = NoiseModel.REQUIRED_STATISTICS

    def transform_graph(self, context: GraphContext, record: AlgorithmRecord) -> None:
        chooser = _FactorChooser(self, context, record)
        choices = [(x, chooser.choose_factors(x)) for x in find_regions(context.module.graph)]
        for region, factors in choices:
            if factors is not None:
                rescale_region(region, factors, context.frozen)
                context.rescaled.update(region.axes)
                record.add_application()


class _FactorChooser:
    def __init__(
        self, settings: Equalization, context: GraphContext, record: AlgorithmRecord
    ) -> None:
        self.settings, self.context, self.record = settings, context, record
        self.plan, self.statistics = context.plan, context.statistics
        self.groups = {
            site.tensor: group
            for site, group in assign_groups(self.plan, context.target).items()
            if group.kind == "activation" and site.tensor in self.statistics
        }
        self.noise_model = NoiseModel(self.statistics, context.target)
        self.total_noise = self.noise_model.predict_total_noise(self.plan)
        ops = (node for node in self.plan if "val" in node.meta)
        self.total_cost = sum(
            count_elements(x) * _ELEMENTWISE_COST + count_multiply_adds(x) for x in ops
        )

    def choose_factors(self, region: Region) -> Tensor | None:
        """Return the factor of each channel, or `None` if rescaling is not profitable."""
        tensors = [tensor for tensor in region.axes if tensor in self.groups]
        if not tensors:
            return None
        added_op_count = self._count_added_ops(region)
        if added_op_count is None or not all(self.statistics[x].channels for x in tensors):
            self.record.add_skip("the region cannot be rescaled")
            return None
        if added_op_count and self.total_noise <= self.settings.noise_threshold:
            self.record.add_skip("the model is accurate without added ops")
            return None

        relative_range = self._compute_relative_range(region, tensors)
        candidates = [
            _FACTOR_LEVELS / (relative_range**strength * _FACTOR_LEVELS).ceil()
            for strength in self.settings.strengths
        ]
        noise_before = self._predict_noise(region, tensors, torch.ones_like(relative_range))
        noises = [self._predict_noise(region, tensors, factors) for factors in candidates]
        noise_after = min(noises)
        factors = candidates[noises.index(noise_after)]
        if region.is_linear and not added_op_count:
            skew = torch.stack([self._get_channels(x).range_skew for x in tensors]).sum(0)
            signs = torch.where(skew < 0, -1.0, 1.0)
            return (
                signs * factors
                if noise_after < _MAX_LINEAR_NOISE_FRACTION * noise_before
                else signs
            )
        if noise_after < _MAX_NOISE_FRACTION * noise_before and (
            not added_op_count
            or self._is_profitable(region, tensors, added_op_count, noise_before, noise_after)
        ):
            return factors
        self.record.add_skip("it would remove too little noise")
        return None

    def _is_profitable(
        self, region: Region, tensors: list[Node], added_op_count: int, before: float, after: float
    ) -> bool:
        price = _NOISE_PER_LATENCY
        ops = (op for op in (*region.axes, *region.boundary_ops) if op in self.plan)
        if all(self.plan[op].is_static for op in ops):
            # `before` assumes min-max ranges, but a range ends where its consumer saturates.
            noises = (
                self.noise_model.predict_noise(self.groups[x], frozenset([x])) for x in tensors
            )
            before, price = min(before, sum(noises)), _INTEGER_NOISE_PER_LATENCY
        if before - after > self.total_noise / 4:
            price = _DOMINANT_NOISE_PER_LATENCY
        op_cost = _ELEMENTWISE_COST * max(map(count_elements, tensors))
        return before - after > price * added_op_count * op_cost / max(self.total_cost, 1)

    def _count_added_ops(self, region: Region) -> int | None:
        """Return how many ops rescaling adds, or `None` if their rounding would undo the gain."""
        if not region.sources or any(get_dtype(x) != torch.float32 for x in region.axes):
            return None
        boundary = [(tensor, tensor) for tensor in region.sources] + region.sinks
        unfoldable = [op for tensor, op in boundary if not self._get_layer(op, region.axes[tensor])]
        for op in map(get_producer, unfoldable):
            accepts_unscaled = is_op(op, *_UNSCALED_CONSUMERS) and op not in region.sources
            is_float_op = (
                op in self.plan and not self.plan[op].annotator and not Layer.from_node(op)
            )
            if not (accepts_unscaled or is_float_op) or get_constant(op) is not None:
                return None
        return len(unfoldable) + 3 * sum(node.target in GATED_ACTIVATIONS for node in region.axes)

    def _compute_relative_range(self, region: Region, tensors: list[Node]) -> Tensor:
        """Return the fraction of the range that each channel uses, over all `tensors`."""
        ranges = torch.stack([self._get_channel_ranges(region, tensor) for tensor in tensors])
        ranges = ranges / ranges.amax(1, keepdim=True).clamp(min=1e-30)
        if region.is_linear:
            noises = [
                self._get_element_noise(x) * self._get_channels(x).sensitivity.sum()
                for x in tensors
            ]
            ranges = (torch.stack(noises) @ ranges.square()).sqrt()[None]
        relative_range = ranges.amax(0) / ranges.max().clamp(min=1e-30)
        return relative_range.where(relative_range > 0, 1.0)

    def _predict_noise(self, region: Region, tensors: list[Node], factors: Tensor) -> float:
        """Return the noise of the region's activations and of its sinks' weights."""
        noise = 0.0
        for tensor in tensors:
            ranges = self._get_channel_ranges(region, tensor)
            scale_growth = (ranges * factors).max() / ranges.max().clamp(min=1e-30)
            sensitivity = (self._get_channels(tensor).sensitivity / factors.square()).sum()
            noise += self._get_element_noise(tensor) * float(scale_growth.square() * sensitivity)
        for tensor, consumer in region.sinks:
            is_quantized_sum = (
                is_op(consumer, *ADDITIVE_OPS) and {tensor, consumer} <= self.groups.keys()
            )
            if is_quantized_sum and factors.max() > 1:  # the operand is rounded again, unscaled
                noise += (
                    self._get_element_noise(tensor) * self.statistics[consumer].total_sensitivity
                )
            if layer := self._get_layer(consumer, region.axes[tensor]):
                noise += self._predict_sink_noise(layer, factors)
        return noise

    def _predict_sink_noise(self, layer: Layer, factors: Tensor) -> float:
        config = self.plan[layer.node]
        inputs, outputs = (self.statistics.get(node) for node in (layer.input, layer.node))
        if not (
            config.annotator
            and config.format
            and inputs
            and inputs.channels
            and outputs
            and outputs.channels
        ):
            return 0.0
        blocks = layer.blocks / factors.view(layer.groups, 1, -1, 1)
        power = inputs.channels.mean_power * factors.square()
        return predict_weight_noise(
            blocks, config.format.weight, power, outputs.channels.sensitivity
        )

    def _get_element_noise(self, tensor: Node) -> float:
        """Return the mean square of one element's rounding error."""
        statistics, scheme = self.statistics[tensor], self.groups[tensor].scheme
        if scheme.dynamic:
            return statistics.dynamic_noise / max(statistics.total_sensitivity, 1e-30)
        scale: float = (statistics.histogram.high - statistics.histogram.low) / 2**scheme.bits
        return scale**2 / 12

    def _get_channel_ranges(self, region: Region, tensor: Node) -> Tensor:
        """Without an activation that zeroes them, typical maxima describe channels best."""
        channels = self._get_channels(tensor)
        return channels.rms_abs_max if region.is_linear else channels.estimated_abs_max

    def _get_channels(self, tensor: Node) -> ChannelStatistics:
        channels = self.statistics[tensor].channels
        assert channels is not None
        return channels

    def _get_layer(self, node: Node, axis: int) -> Layer | None:
        return get_scalable_layer(node, axis, self.context.frozen)
