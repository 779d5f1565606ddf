"""A builder for chains of quantized ops, used by passes on the converted graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from edgequant_annotators.arguments import get_shape

from ..scheme import INT8_WEIGHT, INT16, INT32_BIAS, Scheme
from . import qdq
from .editor import Editor
from .nodes import get_dtype, source
from .qdq import Grid

aten = torch.ops.aten

NCHW_TO_NHWC = (0, 2, 3, 1)
NHWC_TO_NCHW = (0, 3, 1, 2)


def create_int16_grid(abs_max: float) -> Grid:
    """Return the symmetric int16 grid whose largest value is `abs_max`."""
    return Grid(abs_max / INT16.high, 0, INT16.low, INT16.high, INT16.dtype)


@dataclass(frozen=True)
class QuantizedTensor:
    """A dequantize node. Each method appends an op with its Q/DQ pair, and returns the result.

    Attributes:
        edit: Creates the new nodes.
        node: The dequantize node.
    """

    edit: Editor
    node: Node

    @property
    def grid(self) -> Grid:
        return Grid.of(self.node)

    @property
    def codes(self) -> Node:
        """The integer tensor."""
        return source(self.node)

    @property
    def shape(self) -> tuple[int, ...]:
        return get_shape(self.node)

    @property
    def abs_max(self) -> float:
        """The largest magnitude on the grid."""
        return max(map(abs, self.grid.float_range))

    def apply_op(
        self, op: Callable[..., object], *args: object, grid: Grid | None = None
    ) -> QuantizedTensor:
        """Return `op(self, *args)`, quantized to `grid`, or else to this tensor's grid."""
        result = self.edit(op, self.node, *args)
        return replace(self, node=qdq.insert_qdq_pair(self.edit, result, grid or self.grid))

    def apply_op_and_requantize(
        self, op: Callable[..., object], *args: object, grid: Grid
    ) -> QuantizedTensor:
        """As `apply_op`, where `grid` may have fewer bits, which lowering needs as a second op."""
        has_fewer_bits = grid.high < self.grid.high
        op_grid = replace(self.grid, scale=grid.scale) if has_fewer_bits else grid
        return self.apply_op(op, *args, grid=op_grid).requantize_to(grid)

    def requantize_to(self, grid: Grid) -> QuantizedTensor:
        if grid == self.grid:
            return self
        return replace(self, node=qdq.insert_qdq_pair(self.edit, self.node, grid))

    def multiply_scale(self, factor: float) -> QuantizedTensor:
        """Return the same integers read with another scale, which TOSA allows for each op."""
        grid = replace(self.grid, scale=self.grid.scale * factor)
        node = qdq.insert_dequantize(self.edit, self.codes, grid, get_dtype(self.node))
        return replace(self, node=node)

    def reshape_to(self, shape: Sequence[int]) -> QuantizedTensor:
        if tuple(shape) == self.shape:
            return self
        return self.apply_op(aten.reshape.default, list(shape))

    def permute_axes(self, order: Sequence[int]) -> QuantizedTensor:
        if list(order) == sorted(order):
            return self
        return self.apply_op(aten.permute_copy.default, list(order))

    def apply_window_sum(
        self, factors: Tensor, window: list[int], grid: Grid, offsets: Tensor | None = None
    ) -> QuantizedTensor:
        """Return `factor * sum(window) + offset` for each channel and each window of an image.

        It is a depthwise convolution whose weight codes have one magnitude, so the factors are not
        rounded.

        Args:
            factors: One value for each channel. At least one is not zero.
            window: The height and the width of the window.
            grid: The grid of the result.
            offsets: One value for each channel, if there is a bias.
        """
        # Codes of ±1 compress best, and large codes give the bias a fine scale.
        code_magnitude = 1 if offsets is None else INT8_WEIGHT.high
        factors = factors.to(self.node.meta["val"].device, torch.float32)
        magnitudes = factors.abs()
        scales = torch.where(magnitudes > 0, magnitudes, magnitudes.max()) / code_magnitude
        codes = (factors.sign() * code_magnitude).view(-1, 1, 1, 1).expand(-1, 1, *window)
        weight, bias = self._store_per_channel(codes, scales, INT8_WEIGHT), None
        if offsets is not None:
            bias_scales = scales * self.grid.scale
            bias = self._store_per_channel(
                offsets.to(scales) / bias_scales, bias_scales, INT32_BIAS
            )
        stride, padding, dilation, groups = [1, 1], [0, 0], [1, 1], len(factors)
        return self.apply_op_and_requantize(
            aten.conv2d.default, weight, bias, stride, padding, dilation, groups, grid=grid
        )

    def _store_per_channel(self, codes: Tensor, scales: Tensor, scheme: Scheme) -> Node:
        zero_points = torch.zeros_like(scales, dtype=torch.int32)
        return self.edit(
            qdq.CHANNEL_DEQUANTIZE,
            *map(self.edit.constant, (codes.round().to(scheme.dtype), scales, zero_points)),
            *(0, scheme.low, scheme.high, scheme.dtype),
            **qdq.get_out_dtype_kwargs(get_dtype(self.node)),
        )
