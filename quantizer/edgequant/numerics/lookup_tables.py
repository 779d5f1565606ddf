"""Functions of int16 values that a backend evaluates by linear interpolation."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .qparams import Grid

# 512 segments cover the 65,536 codes.
CODES_PER_SEGMENT = 128


@dataclass(frozen=True)
class LookupTable:
    """An elementwise function, stored at the ends of 512 segments."""

    function: Callable[[Tensor], Tensor]

    def compose(self, qparams: Grid, outer: LookupTable) -> LookupTable:
        """Return one table for this function, saturated to `qparams`, followed by `outer`."""
        return LookupTable(lambda x: outer.function(self.function(x).clamp(*qparams.float_range)))

    def interpolate(self, x: Tensor, input_qparams: Grid, output_qparams: Grid) -> Tensor:
        """Return what the backend computes for `x`, before its output is rounded."""
        position = (x.float() / input_qparams.scale).round_().div_(CODES_PER_SEGMENT)
        segment = position.floor()
        start, end = self._evaluate_ends(segment, input_qparams.scale * CODES_PER_SEGMENT)
        start, end = (value.clamp_(*output_qparams.float_range) for value in (start, end))
        return start.lerp_(end, position.sub_(segment)).to(x.dtype)

    def evaluate_entries(self, input_qparams: Grid) -> Tensor:
        """Return the function's values at the ends of all segments."""
        codes = torch.arange(-(2**15), 2**15 + 1, CODES_PER_SEGMENT)
        return self.function(codes * input_qparams.scale)

    def compute_input_error(self, x: Tensor, scale: Tensor | float) -> Tensor:
        """Return the error in `x` that would change the output as much as interpolation does."""
        width = scale * CODES_PER_SEGMENT
        segment, exact = (x / width).floor(), self.function(x)
        start, end = self._evaluate_ends(segment, width)
        interpolation_error = (start.lerp(end, x / width - segment) - exact).abs()
        variation = (exact - start).abs() + (end - exact).abs()
        return width * (interpolation_error / variation.clamp(min=1e-300)).nan_to_num(1.0, 1.0)

    def _evaluate_ends(self, segment: Tensor, width: Tensor | float) -> tuple[Tensor, Tensor]:
        return self.function(segment * width), self.function((segment + 1) * width)
