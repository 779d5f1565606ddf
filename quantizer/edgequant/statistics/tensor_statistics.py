"""What values a tensor takes, and how much an error in each of them affects the outputs.

A backward pass from a random direction in the outputs gives each element a gradient `g`. A small
error `e` in that element then adds `(g * e) ** 2` to the outputs' noise, relative to their signal.
`g ** 2` is called the element's sensitivity.
"""

import enum
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from edgequant_annotators import Weight
from edgequant_annotators.linear import embedding

from ..graph.layers import LAYERS, flatten_positions, get_channel_axis, get_dynamic_scale_axes
from ..graph.nodes import is_op
from .histogram import Histogram, get_strided_indices

_COHERENCE_SAMPLE_COUNT = 12
_MAX_MASKED_POSITIONS = 1024


class Statistic(enum.Flag):
    """What can be collected about a tensor."""

    NONE = 0
    # The values. All statistics but the next one are collected together with it.
    HISTOGRAM = enum.auto()
    # The effect of a relative error, such as float16 rounding.
    RELATIVE_SENSITIVITY = enum.auto()
    # The histogram weighted by sensitivity, and the noise of dynamic and embedding quantization.
    SENSITIVITY = enum.auto()
    # The magnitude and the sensitivity of each channel.
    CHANNELS = enum.auto()
    # Of a layer's output: the sensitivity of each token or pixel.
    POSITION_SENSITIVITY = enum.auto()
    # Of a layer's output: which values reach the model's outputs, unlike those that a ReLU zeroes.
    ACTIVE_MASKS = enum.auto()


@dataclass
class ChannelStatistics:
    """Statistics with one entry for each index of the channel axis.

    Attributes:
        abs_maxima: The largest magnitude in each sample.
        power_sum: The mean square, summed over the samples.
        sensitivity: The total sensitivity.
        range_skew: Positive where the values extend further above 0 than below.
    """

    abs_maxima: list[Tensor] = field(default_factory=list)
    power_sum: Tensor = field(default_factory=lambda: torch.tensor(0.0))
    sensitivity: Tensor = field(default_factory=lambda: torch.tensor(0.0))
    range_skew: Tensor = field(default_factory=lambda: torch.tensor(0.0))

    def add_sample(self, value: Tensor, sensitivity: Tensor, axis: int) -> None:
        value, sensitivity = (
            x.movedim(axis, 0).reshape(x.shape[axis], -1) for x in (value, sensitivity)
        )
        low, high = value.amin(1), value.amax(1)
        self.abs_maxima.append(torch.maximum(high, -low))
        self.range_skew = self.range_skew + high + low
        self.power_sum = self.power_sum + value.norm(dim=1).square() / value.shape[1]
        self.sensitivity = self.sensitivity + sensitivity.sum(1)

    @property
    def estimated_abs_max(self) -> Tensor:
        """The magnitude that each channel may reach on unseen inputs."""
        maxima = torch.stack(self.abs_maxima)
        observed = maxima.amax(0)
        # A channel whose maximum varies between samples may exceed it.
        extrapolated = (observed.square() / maxima.mean(0).clamp(min=1e-30)).clamp(
            max=observed.max()
        )
        # So may a small one, as far as any channel did that was as small in all its other samples.
        second_largest, order = maxima.topk(min(2, len(maxima)), 0).values[-1].sort()
        indices = torch.searchsorted(second_largest, extrapolated.maximum(observed), right=True) - 1
        return extrapolated.maximum(observed[order].cummax(0).values[indices])

    @property
    def rms_abs_max(self) -> Tensor:
        """The root mean square of the per-sample maxima."""
        return torch.stack(self.abs_maxima).square().mean(0).sqrt()

    @property
    def mean_power(self) -> Tensor:
        return self.power_sum / len(self.abs_maxima)


@dataclass
class TensorStatistics:
    """The statistics of one float tensor. `Statistic` says which fields are filled.

    Attributes:
        histogram: The values.
        weighted_histogram: The values, each weighted by its sensitivity.
        channels: Per-channel statistics, if the tensor has a channel axis.
        position_sensitivity: For each sample, the sensitivity of each token or pixel.
        active_masks: For each sample, some positions and their mask, or `None` if all are active.
        dynamic_noise: The output noise that dynamic int8 quantization of the tensor adds.
        relative_sensitivity: The output noise that a relative error of 1 in each value would add.
        embedding_noise: Of an embedding's output: the noise that an int8 weight adds.
    """

    histogram: Histogram = field(default_factory=Histogram)
    weighted_histogram: Histogram = field(default_factory=Histogram)
    channels: ChannelStatistics | None = None
    position_sensitivity: list[Tensor] = field(default_factory=list)
    active_masks: list[tuple[slice, Tensor | None]] = field(default_factory=list)
    dynamic_noise: float = 0.0
    embedding_noise: float = 0.0
    relative_sensitivity: float = 0.0
    # The output noise of a trial rounding, and what it would be with independent errors.
    _correlated_noise: float = 0.0
    _independent_noise: float = 0.0

    @property
    def coherence(self) -> float:
        """The factor by which rounding errors add up, as when many small values all become 0."""
        if self._independent_noise <= 0:
            return 1.0
        return max(self._correlated_noise / self._independent_noise, 1.0)

    @property
    def total_sensitivity(self) -> float:
        return float(self.weighted_histogram.counts.sum())

    def add_sample(
        self, node: Node, value: Tensor, gradient: Tensor, axis: int | None, required: Statistic
    ) -> None:
        """Add one sample's `value` and `gradient`. `axis` is the channel axis, if there is one."""
        if Statistic.RELATIVE_SENSITIVITY in required:
            self.relative_sensitivity += float(torch.linalg.vector_norm(value * gradient)) ** 2
        if Statistic.HISTOGRAM not in required:
            return
        sensitivity = gradient.square()
        self.histogram.add_batch(value)
        if is_op(node, *LAYERS):
            self._add_positions(node, gradient, sensitivity, required)
        if not value.numel():
            return
        if Statistic.CHANNELS in required and axis is not None:
            self.channels = self.channels or ChannelStatistics()
            self.channels.add_sample(value, sensitivity, axis)
        if Statistic.SENSITIVITY in required:
            self.weighted_histogram.add_batch(value, sensitivity)
            self._add_noise(node, value, gradient, sensitivity)

    def _add_positions(
        self, layer: Node, gradient: Tensor, sensitivity: Tensor, required: Statistic
    ) -> None:
        if Statistic.POSITION_SENSITIVITY in required:
            self.position_sensitivity.append(sensitivity.sum(get_channel_axis(layer)).flatten())
        if Statistic.ACTIVE_MASKS in required:
            rows = flatten_positions(gradient, layer)
            indices = get_strided_indices(len(rows), _MAX_MASKED_POSITIONS, len(self.active_masks))
            is_active = rows[indices] != 0
            self.active_masks.append((indices, None if is_active.all() else is_active))

    def _add_noise(self, node: Node, value: Tensor, gradient: Tensor, sensitivity: Tensor) -> None:
        scale = (self.histogram.high - self.histogram.low) / 255
        if scale > 0 and self.histogram.batch_count <= _COHERENCE_SAMPLE_COUNT:
            effects = (value / scale).round_().mul_(scale).sub_(value).mul_(gradient)
            self._correlated_noise += float(effects.sum()) ** 2
            self._independent_noise += float(effects.norm()) ** 2
        if is_op(node, torch.ops.aten.embedding):
            role = embedding.roles["weight"]
            assert isinstance(role, Weight)
            size = role.get_group_size(value.shape[-1]) or value.shape[-1]
            scales = value.reshape(-1, size).abs().amax(1) / 127
            self.embedding_noise += (
                float(scales.square() @ sensitivity.reshape(-1, size).sum(1)) / 12
            )
        if layer := next((user for user in node.users if is_op(user, *LAYERS)), None):
            axes = get_dynamic_scale_axes(layer)
            scales = (value.amax(axes).clamp(min=0) - value.amin(axes).clamp(max=0)) / 255
            self.dynamic_noise += float((scales.square() * sensitivity.sum(axes)).sum()) / 12
