"""GPTQ, preceded by a least-squares reconstruction of the layer's float output."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from edgequant_annotators.arguments import get_arguments, get_shape

from ..graph.layers import Layer, flatten_positions
from ..graph.nodes import is_op
from ..numerics.weights import QuantizedWeight, choose_scales
from ..passes.optimize.windows import get_window_argument
from ..scheme import Scheme
from ..statistics.tensor_statistics import Statistic
from .base import Algorithm, AlgorithmRecord, LayerContext

aten = torch.ops.aten
# Columns are rounded in batches of this size, with one update of the remaining columns for each.
_LAZY_BATCH_SIZE = 128
_MAX_CHUNK_ELEMENTS, _MAX_PART_ELEMENTS = 2**24, 2**22
# A layer gets more rows than it needs while they have at most this many elements, or rows.
_CHEAP_ELEMENT_COUNT, _CHEAP_ROW_COUNT = 2**23, 4096
_MAX_USEFUL_ROWS_PER_COLUMN = 128
_MIN_HESSIAN_BLOCK_SIZE = 1536


class Rows(NamedTuple):
    """Input vectors, and the errors of the outputs or of the inputs, as [group, row, value]."""

    inputs: Tensor
    residuals: Tensor


@dataclass(frozen=True)
class GPTQ(Algorithm):
    """Rounds a weight so that the layer's output, rather than the weight, has the least error.

    With the quantized model's inputs `X` and the float model's outputs `Y`, the weight first moves
    by `(Y - X W^T)^T X H^-1`, where `H = X^T X` is the Hessian. That undoes part of the earlier
    layers' error. Columns are then rounded in order of decreasing energy, and each one's error is
    compensated in the remaining ones (Frantar et al., 2022, arXiv:2210.17323).

    Args:
        damping: The least fraction of its diagonal that is added to the Hessian. It is below the
            energy of int8 noise, so that a layer can filter that noise. Few rows increase it.
        rows_per_column: The least number of input vectors to sample for each weight column.
        max_block_size: The most columns that share a Hessian. A wider layer, or one with few
            outputs for its width, gets a block-diagonal Hessian, so that cost follows its size.
        reconstruct: Whether to move the weight before rounding it.
    """

    damping: float = 5e-5
    rows_per_column: int = 8
    max_block_size: int = 4096
    reconstruct: bool = True
    required_statistics: ClassVar[Statistic] = Statistic.POSITION_SENSITIVITY

    def update_layer(self, layer: LayerContext, record: AlgorithmRecord) -> None:
        float_layer = Layer.from_node(layer.node)
        if float_layer is None or not is_op(layer.node, aten.linear, aten.conv2d):
            record.add_skip("only linears and ordinary 1-d and 2-d convolutions are supported")
            return
        weight = float_layer.blocks.flatten(2)
        sampler = _RowSampler(layer, weight, self._count_rows(weight))
        half = math.ceil(len(layer.inputs) / 2)
        halves = (range(half), range(half, len(layer.inputs)))
        moments = self.create_moments(weight, sampler.uses_input_errors)
        for half_index, sample_indices in enumerate(halves):
            for rows in sampler.iterate_chunks(sample_indices):
                moments.add_rows(rows, half_index)
        if sampler.uses_input_errors:
            moments.cross_correlation = weight @ moments.cross_correlation
        group = layer.state.groups[layer.weight_site]
        # An annotator may ask for one scale, whatever the format.
        scheme = replace(group.scheme, per_channel=group.axis is not None)
        codes, scales = self.round_weight(weight, moments, sampler.effective_row_count, scheme)
        codes = codes.reshape(float_layer.weight.shape).to(group.scheme.dtype)
        layer.set_weight(QuantizedWeight(codes, scales, group.scheme, group.axis))
        if layer.state.get_bias(layer.node) is not None:
            # The fit ignored the inputs' mean, so the bias must keep the outputs' mean as it was.
            change = layer.state.get_weight(layer.weight_site).dequantize().view_as(weight) - weight
            input_mean = (sampler.input_sum / sampler.weight_sum).view(len(weight), -1, 1)
            layer.shift_bias(-(change @ input_mean).flatten().to(float_layer.weight.dtype))
        record.add_application()

    def create_moments(self, weight: Tensor, uses_input_errors: bool = False) -> Moments:
        """Return empty moments for `weight`, which is [group, output, column]."""
        return Moments(weight, self._get_block_size(weight), uses_input_errors)

    def round_weight(
        self, weight: Tensor, moments: Moments, row_count: float, scheme: Scheme
    ) -> tuple[Tensor, Tensor]:
        """Return the codes and the scales of `weight`, which is [group, output, column].

        `row_count` is the number of independent rows that `moments` is worth.
        """
        factors = [self._factorize_hessian(hessian, row_count) for hessian in moments.hessians]
        # Outputs with their own scales are independent, so a large weight is rounded in parts.
        is_separable = scheme.per_channel and len(weight) == 1
        part_size = (
            max(_MAX_PART_ELEMENTS // weight.shape[2], 1) if is_separable else weight.shape[1]
        )
        parts = [
            self._round_outputs(weight, moments, slice(start, start + part_size), factors, scheme)
            for start in range(0, weight.shape[1], part_size)
        ]
        codes, scales = zip(*parts, strict=True)
        return torch.cat(codes, dim=1), torch.cat(scales)

    def _round_outputs(
        self,
        weight: Tensor,
        moments: Moments,
        outputs: slice,
        factors: Sequence[tuple[Tensor, Tensor]],
        scheme: Scheme,
    ) -> tuple[Tensor, Tensor]:
        weight = weight[:, outputs]
        if self.reconstruct:
            updates = [
                _solve_update(moments.cross_correlation[..., outputs, columns], *factor)
                for columns, factor in zip(moments.blocks, factors, strict=True)
            ]
            # Each block tries to remove the same error, so together they would overshoot.
            weight = weight + torch.cat(updates, dim=2) / len(updates)
        values_per_scale = scheme.group_size or (
            weight.shape[2] if scheme.per_channel else weight.numel()
        )
        scales = choose_scales(weight.reshape(-1, values_per_scale), scheme)
        codes = (weight.reshape(-1, values_per_scale) / scales[:, None]).view_as(weight)
        element_scales = scales.repeat_interleave(values_per_scale).view_as(weight)
        for columns, (order, inverse_factor) in zip(moments.blocks, factors, strict=True):
            indices = order + columns.start
            block, block_scales = weight[..., indices], element_scales[..., indices]
            codes[..., indices] = _round_columns(block, block_scales, inverse_factor, scheme)
        return codes.to(scheme.dtype), scales

    def _count_rows(self, weight: Tensor) -> int:
        group_count, _, column_count = weight.shape
        block_size = min(column_count, self._get_block_size(weight))
        cheap_count = max(_CHEAP_ELEMENT_COUNT // (group_count * column_count), _CHEAP_ROW_COUNT)
        useful_count = min(cheap_count, _MAX_USEFUL_ROWS_PER_COLUMN * block_size)
        return max(self.rows_per_column * block_size, useful_count)

    def _get_block_size(self, weight: Tensor) -> int:
        _, output_count, column_count = weight.shape
        if column_count <= _MIN_HESSIAN_BLOCK_SIZE:
            return min(column_count, self.max_block_size)
        return min(max(4 * output_count, _MIN_HESSIAN_BLOCK_SIZE // 4), self.max_block_size)

    def _factorize_hessian(self, hessian: Tensor, row_count: float) -> tuple[Tensor, Tensor]:
        """Return the column order, and in that order the upper `U` with `U^T U = H^-1`."""
        energy = hessian.diagonal(dim1=1, dim2=2)
        floor = 0.1 * energy.median(1, keepdim=True).values + 1e-6 * energy.amax(1, keepdim=True)
        # With few rows for each column the data say little, so the weight stays nearer its own.
        scarcity = hessian.shape[1] / row_count
        damping = (self.damping + min(scarcity / 2, 8 * scarcity**3)) * (energy + floor) + 1e-30
        order = energy.mean(0).argsort(descending=True, stable=True)
        reverse = order.flip(0)
        damped = (hessian + damping.diag_embed())[:, reverse][:, :, reverse]
        factor = torch.linalg.cholesky(damped).flip(1, 2)
        identity = torch.eye(len(order), device=hessian.device)
        return order, torch.linalg.solve_triangular(factor, identity, upper=True)


class Moments:
    """Accumulates a layer's block-diagonal Hessian, and the cross-correlation of each data half."""

    def __init__(
        self, weight: Tensor, max_block_size: int, uses_input_errors: bool = False
    ) -> None:
        group_count, output_count, column_count = weight.shape
        size = math.ceil(column_count / math.ceil(column_count / max_block_size))
        starts = range(0, column_count, size)
        self.blocks = [slice(start, min(start + size, column_count)) for start in starts]
        sizes = (block.stop - block.start for block in self.blocks)
        self.hessians = [weight.new_zeros(group_count, size, size) for size in sizes]
        error_size = column_count if uses_input_errors else output_count
        self.cross_correlation = weight.new_zeros(2, group_count, error_size, column_count)

    def add_inputs(self, inputs: Tensor) -> None:
        """Add input vectors, as [group, row, column], to the Hessian alone."""
        for columns, hessian in zip(self.blocks, self.hessians, strict=True):
            hessian.baddbmm_(inputs[..., columns].mT, inputs[..., columns])

    def add_rows(self, rows: Rows, half_index: int) -> None:
        self.add_inputs(rows.inputs)
        self.cross_correlation[half_index].baddbmm_(rows.residuals.mT, rows.inputs)


def _solve_update(cross_correlation: Tensor, order: Tensor, inverse_factor: Tensor) -> Tensor:
    """Return the least-squares update, shrunk by as much as the two halves of the data disagree.

    Rounding errors are mostly random, and a fit to them would add its own error in every layer.
    """
    first, second = cross_correlation[..., order] @ inverse_factor.mT
    total = first + second
    agreement = 4 * (first * second).sum() / total.square().sum().clamp(min=1e-30)
    update: Tensor = total * agreement.clamp(0, 1) @ inverse_factor
    return update[..., order.argsort()]


def _round_columns(
    weight: Tensor, scales: Tensor, inverse_factor: Tensor, scheme: Scheme
) -> Tensor:
    """Return the codes of `weight`, rounding one column at a time with error compensation."""
    columns, scales = weight.mT.contiguous(), scales.mT.contiguous()
    codes = torch.empty_like(columns)
    compensation = (
        inverse_factor / inverse_factor.diagonal(dim1=1, dim2=2)[..., None]
    ).mT.contiguous()
    for start in range(0, columns.shape[1], _LAZY_BATCH_SIZE):
        end = start + _LAZY_BATCH_SIZE
        errors = torch.zeros_like(columns[:, start:end])
        slices = (
            x[:, start:end].split(1, dim=1)
            for x in (columns, scales, codes, compensation[..., start:end])
        )
        for (column, scale, code, factors), error in zip(
            zip(*slices, strict=True), errors.split(1, dim=1), strict=True
        ):
            column = torch.baddbmm(column, factors, errors, alpha=-1)
            torch.div(column, scale, out=code).round_().clamp_(scheme.low, scheme.high)
            torch.addcmul(column, code, scale, value=-1, out=error)
        columns[:, end:] -= compensation[:, end:, start:end] @ errors
    return codes.mT


class _RowSampler:
    """Samples about `row_count` of the input vectors that a layer's weight is multiplied with."""

    def __init__(self, layer: LayerContext, weight: Tensor, row_count: int) -> None:
        self.layer, self.weight = layer, weight
        self.position_weights = layer.compute_position_weights()
        self.rows_per_sample = math.ceil(row_count / len(layer.inputs))
        self.generator = torch.Generator()
        # A linear's output error is its weight times its input's error, which may be far shorter.
        is_linear = is_op(layer.node, aten.linear)
        self.uses_input_errors = is_linear and weight.shape[2] < 2 * weight.shape[1]
        self.weight_sum = self.weight_square_sum = 0.0
        self.input_sum = weight.new_zeros(())

    @property
    def effective_row_count(self) -> float:
        """The number of equally weighted rows that those sampled so far are worth."""
        return self.weight_sum**2 / self.weight_square_sum

    def iterate_chunks(self, sample_indices: Sequence[int]) -> Iterator[Rows]:
        group_count = len(self.weight)
        sizes = self.weight.shape[2:] if self.uses_input_errors else self.weight.shape[1:]
        row_size = group_count * max(sizes)
        sample_count = max(_MAX_CHUNK_ELEMENTS // (self.rows_per_sample * row_size), 1)
        for start in range(0, len(sample_indices), sample_count):
            sampled = map(self._sample_rows, sample_indices[start : start + sample_count])
            inputs, outputs, weights = map(torch.cat, zip(*sampled, strict=True))
            if not len(weights):
                continue
            self.weight_sum += float(weights.sum())
            self.weight_square_sum += float(weights.square().sum())
            self.input_sum = self.input_sum + weights.T @ inputs
            for matrix in (inputs, outputs):
                if get_arguments(self.layer.node)["bias"] is not None:  # it absorbs the means
                    matrix -= (weights / weights.sum()).T @ matrix
                matrix *= weights.sqrt()
            inputs, outputs = (
                x.unflatten(1, (group_count, -1)).transpose(0, 1) for x in (inputs, outputs)
            )
            yield Rows(
                inputs, outputs - (inputs if self.uses_input_errors else inputs @ self.weight.mT)
            )

    def _sample_rows(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        node, weights = self.layer.node, self.position_weights[index]
        positions = torch.randperm(len(weights), generator=self.generator)[: self.rows_per_sample]
        patches = extract_patches(self.layer.inputs[index].float(), node)
        _, height, width = patches.shape[:3]
        inputs = patches[
            positions // (height * width), positions // width % height, positions % width
        ]
        targets = self.layer.float_inputs if self.uses_input_errors else self.layer.float_outputs
        outputs = flatten_positions(targets[index], node)[positions]
        return inputs.flatten(1), outputs.float(), weights[positions]


def extract_patches(x: Tensor, layer: Node) -> Tensor:
    """Return a view of the input vector at each output position: [image, y, x, channel, ...]."""
    kernel_size = get_shape(get_arguments(layer)["weight"])[2:]
    if not kernel_size:
        return x.reshape(-1, 1, 1, x.shape[-1])
    stride, padding, dilation = (
        get_window_argument(layer, name) for name in ("stride", "padding", "dilation")
    )
    x = x.reshape(-1, *x.shape[-3:])
    if any(padding):
        x = F.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    for axis in (0, 1):
        x = x.unfold(2 + axis, dilation[axis] * (kernel_size[axis] - 1) + 1, stride[axis])
    return x[..., :: dilation[0], :: dilation[1]].permute(0, 2, 3, 1, 4, 5)
