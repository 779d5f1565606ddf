"""Predicts from statistics how much each quantizer of a plan adds to the outputs' noise."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from ..backend.target import Target
from ..graph.layers import Layer, count_accumulated_terms
from ..graph.nodes import get_constant, is_op, source
from ..numerics.half_precision import predict_relative_noise
from ..planning.config import Plan
from ..planning.groups import SharedQParamsGroup, assign_groups
from ..scheme import Scheme
from .histogram import Histogram, merge_histograms
from .range_estimation import estimate_error, estimate_qparams
from .tensor_statistics import Statistic, TensorStatistics

# Gradients are a noisy guide to rare values, so the plain counts keep the remaining weight.
DEFAULT_SENSITIVITY_WEIGHT = 0.7
# GPTQ leaves about this fraction of the noise of rounding to nearest.
_GPTQ_NOISE_FRACTION = 0.25


@dataclass(frozen=True)
class QuantizerNoise:
    """Noise, relative to the outputs' signal, that vanishes if all of `ops` are promoted."""

    ops: frozenset[Node]
    noise: float


def blend_histogram(statistics: TensorStatistics, sensitivity_weight: float) -> Histogram:
    """Return a tensor's histogram, with that fraction of its mass distributed by sensitivity."""
    blend = merge_histograms([statistics.histogram])
    mean_sensitivity = statistics.total_sensitivity / max(float(blend.counts.sum()), 1.0)
    blend.counts *= max((1 - sensitivity_weight) * mean_sensitivity, 1e-30)
    blend.counts += sensitivity_weight * statistics.weighted_histogram.counts
    return blend


def predict_weight_noise(
    blocks: Tensor, scheme: Scheme, power: Tensor, sensitivity: Tensor
) -> float:
    """Return the noise of quantizing a weight.

    Args:
        blocks: The weight, in the layout of `Layer.blocks`.
        scheme: Its integer type.
        power: The mean square of each input channel.
        sensitivity: That of each output channel.
    """
    group_count, output_count, _, tap_count = blocks.shape
    scales = blocks.abs().amax((2, 3)) / scheme.high
    input_energy = power.view(group_count, -1).sum(1, keepdim=True) * tap_count
    noise = scales.square() / 12 * input_energy * sensitivity.view(group_count, output_count)
    return _GPTQ_NOISE_FRACTION * float(noise.sum())


class NoiseModel:
    """A first-order model: the noises of all quantizers are independent, and add up."""

    REQUIRED_STATISTICS = Statistic.HISTOGRAM | Statistic.SENSITIVITY | Statistic.CHANNELS

    def __init__(self, statistics: Mapping[Node, TensorStatistics], target: Target) -> None:
        self.statistics, self.target = statistics, target
        self._cache: dict[tuple[frozenset[Node], str, Scheme], float] = {}

    def predict_total_noise(self, plan: Plan) -> float:
        return sum(item.noise for item in self.list_quantizers(plan))

    def list_quantizers(self, plan: Plan) -> list[QuantizerNoise]:
        """Return the noise of each shared-qparams group, and of each float16 op, that has any."""
        tensors: dict[SharedQParamsGroup, set[Node]] = defaultdict(set)
        ops: dict[SharedQParamsGroup, set[Node]] = defaultdict(set)
        for site, group in assign_groups(plan, self.target).items():
            tensors[group].add(site.tensor if group.kind == "activation" else site.op)
            ops[group].add(site.op)
            if plan[site.op].is_fused:
                ops[group].add(source(site.op))
        noises = {
            group: self.predict_noise(group, frozenset(nodes)) for group, nodes in tensors.items()
        }
        quantizers = [
            QuantizerNoise(frozenset(ops[group]), noise) for group, noise in noises.items()
        ]
        for node, config in plan.items():
            if config.is_half_precision and node in self.statistics:
                term_count = (
                    count_accumulated_terms(node) if config.accumulates_in_half_precision else 1
                )
                relative_noise = predict_relative_noise(term_count)
                noise = relative_noise * self.statistics[node].relative_sensitivity
                quantizers.append(QuantizerNoise(frozenset([node]), noise))
        return [quantizer for quantizer in quantizers if quantizer.noise > 0]

    def predict_noise(self, group: SharedQParamsGroup, nodes: frozenset[Node]) -> float:
        """Return the noise of quantizing the activations `nodes`, or the weight of that op."""
        key = (nodes, group.kind, group.scheme)
        if key not in self._cache:
            if group.kind == "activation":
                self._cache[key] = self._predict_activation_noise(group, nodes)
            else:
                is_weight = group.kind == "weight"
                self._cache[key] = (
                    self.predict_layer_noise(min(nodes), group.scheme) if is_weight else 0.0
                )
        return self._cache[key]

    def _predict_activation_noise(
        self, group: SharedQParamsGroup, tensors: frozenset[Node]
    ) -> float:
        computed = (x for x in sorted(tensors) if x in self.statistics and get_constant(x) is None)
        members = [self.statistics[tensor] for tensor in computed]
        if group.scheme.dynamic or not members:
            return sum(member.dynamic_noise for member in members)
        histograms = [blend_histogram(member, DEFAULT_SENSITIVITY_WEIGHT) for member in members]
        qparams = estimate_qparams(merge_histograms(histograms), group)
        # Values that are only moved are rounded once.
        return max(
            estimate_error(x.weighted_histogram, qparams, group, x.coherence) for x in members
        )

    def predict_layer_noise(self, node: Node, scheme: Scheme) -> float:
        """Return the noise of quantizing the weight of `node` with `scheme`."""
        if node not in self.statistics:
            return 0.0
        if is_op(node, torch.ops.aten.embedding):
            # The statistic is for int8, and the noise is proportional to the square of the step.
            return self.statistics[node].embedding_noise * (127 / scheme.high) ** 2
        layer = Layer.from_node(node)
        if layer is None or layer.input not in self.statistics:
            return 0.0
        inputs, outputs = self.statistics[layer.input].channels, self.statistics[node].channels
        blocks = layer.blocks
        if not (inputs and outputs) or len(inputs.power_sum) != len(blocks) * blocks.shape[2]:
            return 0.0
        return predict_weight_noise(blocks, scheme, inputs.mean_power, outputs.sensitivity)
