"""Symmetric weight quantization, per tensor, per channel or per group."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..scheme import Scheme

# Below 8 bits, each scale is the best of these fractions of the scale that clips nothing.
CLIPPING_RATIOS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6)
_MAX_CHUNK_ELEMENTS = 2**22


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight or a bias as integer codes and scales. Its zero points are 0.

    Attributes:
        codes: The integers, in the shape of the float tensor.
        scales: One scale for each row of `split_by_scale`.
        scheme: The code range and the group size.
        axis: The output channel axis, or `None` for one scale.
    """

    codes: Tensor
    scales: Tensor
    scheme: Scheme
    axis: int | None

    def dequantize(self) -> Tensor:
        """Return the float32 values."""
        rows = split_by_scale(self.codes, self.scheme, self.axis)
        return _merge_rows(rows * self.scales[:, None], self.codes, self.axis)


def split_by_scale(weight: Tensor, scheme: Scheme, axis: int | None) -> Tensor:
    """Reshape `weight` to a matrix with one row for each scale."""
    if axis is None:
        return weight.reshape(1, -1)
    channels = weight.movedim(axis, 0)
    return channels.reshape(-1, scheme.group_size or channels[0].numel())


def _merge_rows(rows: Tensor, weight: Tensor, axis: int | None) -> Tensor:
    axis = axis or 0
    return rows.reshape(weight.movedim(axis, 0).shape).movedim(0, axis)


def quantize_weight(
    weight: Tensor, scheme: Scheme, axis: int | None, scales: Tensor | None = None
) -> QuantizedWeight:
    """Round a weight to the nearest codes, without calibration data.

    Args:
        weight: The float tensor.
        scheme: The code range and the group size.
        axis: The output channel axis, or `None` for one scale.
        scales: The scales to use. By default they come from `choose_scales`.
    """
    rows = split_by_scale(weight, scheme, axis)
    if scales is None:
        scales = choose_scales(rows, scheme)
    # float32 cannot hold every int32 code.
    rows = rows.to(torch.float64 if scheme.bits > 24 else torch.float32)
    codes = round_to_codes(rows, scales, scheme).contiguous()
    if weight.dim() > 2 and (tap_count := weight[0, 0].numel()) > 1:
        kernels = codes.view(-1, tap_count)
        _balance_kernel_errors(kernels, (rows / scales[:, None]).reshape(-1, tap_count) - kernels)
    codes = codes.clamp_(scheme.low, scheme.high).to(scheme.dtype)
    return QuantizedWeight(_merge_rows(codes, weight, axis), scales, scheme, axis)


def round_to_codes(rows: Tensor, scales: Tensor, scheme: Scheme) -> Tensor:
    """Return the nearest code of each value, as a float tensor."""
    return (rows / scales[:, None]).round_().clamp_(scheme.low, scheme.high)


def choose_scales(rows: Tensor, scheme: Scheme) -> Tensor:
    """Return a scale for each row: min-max at 8 bits, and the least squared error below."""
    low, high = rows.amin(1).float(), rows.amax(1).float()
    scales = _round_to_storable(torch.maximum(high / scheme.high, low / scheme.low), scheme)
    if scheme.bits >= 8:
        return scales
    chunk_size = max(1, _MAX_CHUNK_ELEMENTS // rows.shape[1])
    chunks = zip(rows.split(chunk_size), scales.split(chunk_size), strict=True)
    return torch.cat(
        [_search_clipping(chunk.float(), initial, scheme) for chunk, initial in chunks]
    )


def _search_clipping(rows: Tensor, min_max_scales: Tensor, scheme: Scheme) -> Tensor:
    candidates = [_round_to_storable(min_max_scales * ratio, scheme) for ratio in CLIPPING_RATIOS]
    errors = [
        (round_to_codes(rows, scales, scheme).mul_(scales[:, None]) - rows).norm(dim=1)
        for scales in candidates
    ]
    best_indices = torch.stack(errors).argmin(0, keepdim=True)
    return torch.stack(candidates).gather(0, best_indices)[0]


def _round_to_storable(scales: Tensor, scheme: Scheme) -> Tensor:
    # Runtimes store group scales in bfloat16, so the codes must be chosen for the rounded scales.
    return scheme.round_scale(scales.bfloat16().float() if scheme.group_size else scales)


def _balance_kernel_errors(kernels: Tensor, errors: Tensor) -> None:
    """Flip the roundings nearest to a tie, in place, until each kernel's errors sum to about 0.

    Neighbouring inputs are correlated, so that sum dominates the error of the output.
    """
    excess = errors.sum(1, keepdim=True).round_()
    rank = (errors * excess.sign()).argsort(dim=1, descending=True).argsort(dim=1)
    kernels += excess.sign() * (rank < excess.abs())
