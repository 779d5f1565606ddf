"""The roles that an annotator gives to an op's operands and to its output."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import Node

type Interval = tuple[float, float]
UNBOUNDED: Interval = (-math.inf, math.inf)


@dataclass(frozen=True)
class Activation:
    """A tensor with one scale and zero point, which calibration determines.

    Attributes:
        within: The interval that needs resolution. Outside it the op saturates or is undefined.
        fixed: A quantization range that the backend requires, regardless of the data.
    """

    within: Interval = UNBOUNDED
    fixed: Interval | None = None


@dataclass(frozen=True)
class Weight:
    """A constant tensor that is stored quantized.

    Attributes:
        axis: The axis with one scale per index, or a function that returns it for a node.
            `None` means one scale for the tensor.
        group: The number of consecutive values in a matrix row that share a scale. It applies
            only if it divides the row length.
    """

    axis: int | Callable[[Node], int | None] | None = 0
    group: int | None = None

    def get_group_size(self, row_length: int) -> int | None:
        return self.group if self.group and row_length % self.group == 0 else None

    def get_axis(self, node: Node) -> int | None:
        return self.axis(node) if callable(self.axis) else self.axis


@dataclass(frozen=True)
class Bias:
    """A constant tensor that is added to the product of the input and the weight."""


@dataclass(frozen=True)
class SameAs:
    """A tensor that must have the scale and zero point of the operand named `operand`."""

    operand: str


type Role = Activation | Weight | Bias | SameAs
