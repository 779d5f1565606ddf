"""A backend's bounds on the ratios of scales."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.fx import Node

from edgequant_annotators.op_categories import ADDITIVE_OPS
from edgequant_annotators.roles import Interval

from ..graph.layers import LAYERS
from ..graph.nodes import is_op

aten = torch.ops.aten


@dataclass(frozen=True)
class Limits:
    """What a backend's integer kernels require of scales. Scales are increased until it holds.

    Except for `layer_rescale`, the upper bounds apply to int8 inputs. They shrink for int16
    inputs, which leave less headroom in an int32 accumulator.

    Attributes:
        layer_rescale: The upper bound on input scale * weight scale / output scale.
        add_rescale: The bounds on each input scale / output scale of `add` and `sub`.
        mul_rescale: The bounds on the product of the input scales / output scale of `mul` and
            `bmm`.
        integer_bias: Whether a bias is stored as int32 with the scale input scale * weight scale,
            instead of as float. A layer's rescaled accumulator must then fit int32 too.
        plain_rescale: The bounds on input scale / output scale where a tensor only changes its
            bit width, or is summed.
    """

    layer_rescale: float | None = None
    add_rescale: Interval | None = None
    mul_rescale: Interval | None = None
    integer_bias: bool = False
    plain_rescale: Interval | None = None


@dataclass(frozen=True)
class RescaleConstraint:
    """Requires `low <= product of the scales of operands / output scale < high`.

    Attributes:
        operands: Argument names in the op's schema, where `self` is `input`.
        bounds: `(low, high)`.
    """

    operands: tuple[str, ...]
    bounds: Interval

    def compute_ratio(self, scales: Mapping[str, float], output_scale: float) -> float:
        """Return the constrained ratio. `scales` holds the largest scale of each operand."""
        return math.prod(scales[name] for name in self.operands) / output_scale

    def is_satisfied(self, scales: Mapping[str, float], output_scale: float) -> bool:
        low, high = self.bounds
        return low <= self.compute_ratio(scales, output_scale) < high


def get_rescale_constraints(node: Node, limits: Limits) -> list[RescaleConstraint]:
    """Return the constraints on the scales of `node` when it runs on static integers.

    Args:
        node: A layer, an arithmetic op or a sum. Other ops have no constraints.
        limits: The backend's bounds.
    """
    if is_op(node, *LAYERS) and limits.layer_rescale:
        return [RescaleConstraint(("input", "weight"), (0.0, limits.layer_rescale))]
    if is_op(node, *ADDITIVE_OPS) and limits.add_rescale:
        return [RescaleConstraint((name,), limits.add_rescale) for name in ("input", "other")]
    if is_op(node, aten.mul) and limits.mul_rescale:
        return [RescaleConstraint(("input", "other"), limits.mul_rescale)]
    if is_op(node, aten.bmm) and limits.mul_rescale:
        return [RescaleConstraint(("input", "mat2"), limits.mul_rescale)]
    if is_op(node, aten.sum) and limits.plain_rescale:
        return [RescaleConstraint(("input",), limits.plain_rescale)]
    return []
