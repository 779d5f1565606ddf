"""Per-tensor affine quantization: `real = (code - zero_point) * scale`."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from edgequant_annotators.roles import Interval

from ..scheme import Scheme

if TYPE_CHECKING:
    from torch.fx import Node

type GridArguments = tuple[float, int, int, int, torch.dtype]


@dataclass(frozen=True)
class Grid:
    """The quantization parameters (qparams) of a tensor with one scale.

    Attributes:
        scale: The difference between the real values of consecutive codes.
        zero_point: The code of the real value 0.
        low: The smallest code.
        high: The largest code.
        dtype: The integer type that stores the codes.
    """

    scale: float
    zero_point: int
    low: int
    high: int
    dtype: torch.dtype

    @classmethod
    def of(cls, node: Node) -> Grid:
        """Return the qparams of a per-tensor quantize or dequantize node."""
        return cls(*cast(GridArguments, node.args[1:]))

    @property
    def args(self) -> GridArguments:
        """The arguments of a quantize or dequantize op, after its input."""
        return (self.scale, self.zero_point, self.low, self.high, self.dtype)

    @property
    def float_range(self) -> Interval:
        """The real values of the smallest and the largest code."""
        return (
            (self.low - self.zero_point) * self.scale,
            (self.high - self.zero_point) * self.scale,
        )

    @property
    def abs_max(self) -> float:
        """The largest magnitude that can be represented."""
        return max(map(abs, self.float_range))

    def scale_by(self, factor: float) -> Grid:
        """Return the qparams that represent each of these values multiplied by `factor`."""
        zero_point = self.zero_point if factor > 0 else self.low + self.high - self.zero_point
        return replace(self, scale=self.scale * abs(factor), zero_point=zero_point)

    def codes(self, value: Tensor) -> Tensor:
        """Quantize `value` to a tensor of `dtype`."""
        codes = (value.float() * (1 / self.scale)).round_().add_(self.zero_point)
        return codes.clamp_(self.low, self.high).to(self.dtype)

    def dequantize(self, codes: Tensor) -> Tensor:
        """Return the float32 values of integer `codes`."""
        return codes.to(torch.float32, copy=True).sub_(self.zero_point).mul_(self.scale)

    def fake_quantize(self, value: Tensor) -> Tensor:
        """Quantize and dequantize `value`, keeping its dtype."""
        codes = (value.float() / self.scale).round_()
        codes.clamp_(self.low - self.zero_point, self.high - self.zero_point)
        return codes.mul_(self.scale).to(value.dtype)


def compute_qparams(low: float, high: float, scheme: Scheme) -> Grid:
    """Return the qparams with the smallest scale that represent 0 and `low` to `high`."""
    low, high = min(low, 0.0), max(high, 0.0)
    width = 2 * max(-low, high) if scheme.symmetric else high - low
    scale = float(scheme.round_scale(torch.tensor(width / (scheme.high - scheme.low))))
    zero_point = 0 if scheme.symmetric else min(scheme.low - round(low / scale), scheme.high)
    return Grid(scale, zero_point, scheme.low, scheme.high, scheme.dtype)


def fake_quantize_dynamic(value: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Quantize to int8 and dequantize as the runtime does, with qparams from the values.

    Args:
        value: The input of a dynamically quantized layer.
        axes: The axes that one scale covers.
    """
    low = value.amin(axes, keepdim=True).float().clamp(max=0)
    high = value.amax(axes, keepdim=True).float().clamp(min=0)
    scale = ((high - low) / 255).clamp(min=torch.finfo(torch.float32).tiny)
    min_code = (low / scale).round()
    return (value / scale).round_().clamp_(min_code, min_code + 255).mul_(scale).to(value.dtype)
