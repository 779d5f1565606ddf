"""Properties of a backend's integer kernels that affect planning and conversion."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch.fx import Node


def _reject_node(node: Node) -> bool:
    return False


@dataclass(frozen=True)
class Capabilities:
    """What a backend's integer kernels can do. The defaults assume nothing.

    Attributes:
        clamps_by_range: Lowering drops a fused activation, so only the ends of the output's
            quantization range clamp.
        saturates_masks: Masked attention scores may be quantized to int16 before a softmax.
        can_widen_output: Whether an op with int8 inputs can write int16 for its consumers.
        is_interpolated: Whether a function of int16 values runs as a lookup table with 512
            linearly interpolated segments.
        aligned_scale_ratio: Scale alignment sets the scale of an addend to an integer multiple
            of the sum's scale, times this factor.
        stores_integer_state: A mutable buffer that is only read as integers is stored as integers.
        pixel_input: How a uint8 image is normalized. With "float", float ops do it. Otherwise a
            quantized depthwise convolution does, whose input is dequantized from "uint8" directly,
            or first cast to "int8" by portable kernels.
    """

    clamps_by_range: bool = False
    saturates_masks: bool = False
    can_widen_output: Callable[[Node], bool] = _reject_node
    is_interpolated: Callable[[Node], bool] = _reject_node
    aligned_scale_ratio: float = 1.0
    stores_integer_state: bool = False
    pixel_input: Literal["float", "int8", "uint8"] = "float"
