"""Number formats."""

from dataclasses import dataclass

import torch
from torch import Tensor

from edgequant_annotators import Condition

# Backends reject subnormal scales, and multiply two scales.
MIN_SCALE = 2.0**-60


@dataclass(frozen=True)
class Scheme:
    """How one tensor is quantized.

    Attributes:
        dtype: The type that stores the codes.
        low: The smallest code.
        high: The largest code.
        symmetric: Whether the zero point is 0.
        dynamic: Whether the runtime computes the qparams from each input.
        per_channel: Whether a weight has a scale for each output channel.
        group_size: If set, a weight has a scale for this many consecutive inputs of each channel.
        power_of_two: Whether scales are powers of two.
    """

    dtype: torch.dtype
    low: int
    high: int
    symmetric: bool = False
    dynamic: bool = False
    per_channel: bool = False
    group_size: int | None = None
    power_of_two: bool = False

    @property
    def bits(self) -> int:
        if self.dtype.is_floating_point:
            return torch.finfo(self.dtype).bits
        return (self.high - self.low).bit_length()

    def round_scale(self, scale: Tensor) -> Tensor:
        """Round each scale up to the nearest that this scheme can store."""
        scale = scale.clamp(min=MIN_SCALE)
        return scale.log2().ceil().exp2() if self.power_of_two else scale


@dataclass(frozen=True)
class Format:
    """How one op computes.

    Attributes:
        name: The preset's name in recipes and reports.
        activation: The scheme of its inputs and its output.
        weight: The scheme of its weight.
        requires: What a layer with a weight must satisfy.
        fallback: The preset for an op that does not satisfy a condition.
        requires_of_all: What every op must satisfy.
        data_free: Whether a recipe of only this preset keeps the weights independent of the
            calibration data, so that models with a common base get equal weight files.
        float_dtype: In a float32 model, the type of the float tensors that the op reads and writes.
    """

    name: str
    activation: Scheme
    weight: Scheme
    requires: tuple[Condition, ...] = ()
    fallback: str = "float"
    requires_of_all: tuple[Condition, ...] = ()
    data_free: bool = False
    float_dtype: torch.dtype = torch.float32

    @property
    def is_half_precision(self) -> bool:
        return self.float_dtype == torch.float16

    @property
    def is_float(self) -> bool:
        """Whether the op computes without integers, and so needs no annotator and no qparams."""
        return self.activation.dtype.is_floating_point


INT8 = Scheme(torch.int8, -128, 127)
INT8_DYNAMIC = Scheme(torch.int8, -128, 127, dynamic=True)
INT16 = Scheme(torch.int16, -32767, 32767, symmetric=True)
FLOAT16 = Scheme(torch.float16, -65504, 65504, symmetric=True)
INT8_WEIGHT = Scheme(torch.int8, -127, 127, symmetric=True, per_channel=True)
INT32_BIAS = Scheme(torch.int32, -(2**31) + 1, 2**31 - 1, symmetric=True, per_channel=True)
