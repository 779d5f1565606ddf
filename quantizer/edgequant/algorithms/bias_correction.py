"""Bias correction."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from edgequant_annotators.arguments import get_shape

from ..graph.layers import Layer, flatten_positions, get_channel_axis
from ..statistics.tensor_statistics import Statistic
from .base import Algorithm, AlgorithmRecord, GraphContext, LayerContext

_POSITIONS_PER_SAMPLE = 32


@dataclass(frozen=True)
class BiasCorrection(Algorithm):
    """Adds each channel's mean error to the layer's bias (Nagel et al., 2019, arXiv:1906.04721).

    The mean is over the values that reach the model's outputs, so not those that a ReLU zeroes.

    Args:
        max_deviations: Errors are first clamped to this many median absolute deviations from
            their median, so that a few clipped tokens do not shift all the others.
    """

    max_deviations: float = 4.0
    required_statistics: ClassVar[Statistic] = (
        Statistic.POSITION_SENSITIVITY | Statistic.ACTIVE_MASKS
    )

    def transform_graph(self, context: GraphContext, record: AlgorithmRecord) -> None:
        """Give each static layer a bias, which costs nothing in an integer kernel."""
        for node, config in context.plan.items():
            layer = Layer.from_node(node)
            if layer and layer.bias is None and config.is_static and node not in context.frozen:
                channel_count = get_shape(node)[get_channel_axis(node)]
                layer.shift_outputs(layer.weight.new_zeros(channel_count)).update_node()

    def update_layer(self, layer: LayerContext, record: AlgorithmRecord) -> None:
        bias = layer.state.get_bias(layer.node)
        if bias is None:
            record.add_skip("a dynamic layer without a bias")
            return
        errors, weights, masks = [], [], []
        samples = zip(
            layer.float_outputs,
            layer.compute_outputs(len(layer.statistics.active_masks)),
            layer.compute_position_weights(),
            layer.statistics.active_masks,
            strict=False,
        )
        for expected, actual, position_weights, (indices, is_active) in samples:
            expected, actual = (
                flatten_positions(x, layer.node)[indices] for x in (expected, actual)
            )
            if len(expected):
                errors.append((expected - actual).float())
                weights.append(position_weights[indices])
                masks.append(is_active)

        low, high = self._compute_bounds(errors, weights, masks)
        total, count = torch.tensor(0.0), torch.tensor(1.0)
        for error, weight, is_active in zip(errors, weights, masks, strict=True):
            weight = weight if is_active is None else weight * is_active
            total, count = total + (weight * error.clamp_(low, high)).sum(0), count + weight.sum(0)
        layer.shift_bias((total / count).to(bias.dtype))
        record.add_application()

    def _compute_bounds(
        self, errors: list[Tensor], weights: list[Tensor], masks: list[Tensor | None]
    ) -> tuple[Tensor, Tensor]:
        """Return each channel's bounds on the error, from a weighted sample of the positions."""
        generator, sampled = torch.Generator(), []
        for error, weight, is_active in zip(errors, weights, masks, strict=True):
            indices = torch.multinomial(
                weight[:, 0].cpu(), _POSITIONS_PER_SAMPLE, True, generator=generator
            )
            rows = error[indices]
            sampled.append(rows if is_active is None else rows.where(is_active[indices], torch.nan))
        values = torch.cat(sampled)
        median = values.nanmedian(0).values.nan_to_num()
        spread = self.max_deviations * (values - median).abs().nanmedian(0).values.nan_to_num()
        return median - spread, median + spread
