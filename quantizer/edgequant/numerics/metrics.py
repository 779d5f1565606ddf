"""The signal-to-quantization-noise ratio (SQNR), and its sampling error."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from edgequant_annotators.eligibility import MAX_SCALAR

_DECIBELS_PER_NEPER = 10 / math.log(10)


def to_decibels(signal: float, noise: float) -> float:
    """Return 10 log10(signal / noise) of two energies. A NaN gives minus infinity."""
    if noise == 0:
        return math.inf
    ratio = signal / noise
    return 10 * math.log10(ratio) if ratio > 0 else -math.inf


def to_noise_ratio(sqnr: float) -> float:
    """Return the noise energy, relative to the signal's, of an SQNR in dB."""
    return 10 ** (-max(sqnr, -100.0) / 10)


def compute_energies(expected: Tensor, actual: Tensor) -> tuple[float, float]:
    """Return the energies of `expected` and of the error of `actual`, without infinite masks.

    A different shape or a NaN gives an infinite error.
    """
    if expected.shape != actual.shape:
        return 1.0, math.inf
    expected, actual = expected.detach().float(), actual.detach().float()
    if not float(expected.norm()) < MAX_SCALAR:
        is_finite = ~(expected.abs() >= MAX_SCALAR)
        expected, actual = expected[is_finite], actual[is_finite]
    noise = float((actual - expected).norm()) ** 2
    return float(expected.norm()) ** 2, math.inf if math.isnan(noise) else noise


def compute_sqnr(expected: Tensor, actual: Tensor) -> float:
    """Return the SQNR of a whole tensor in dB. Model outputs are judged by `OutputMetric`."""
    return to_decibels(*compute_energies(expected, actual))


@dataclass(frozen=True)
class SqnrEstimate:
    """An SQNR that was measured on a sample, and its standard error, both in dB."""

    sqnr: float
    standard_error: float = 0.0


def estimate_sqnr(signal: Tensor, noise: Tensor, value_count: float) -> SqnrEstimate:
    """Return the SQNR over several samples, with its standard error by the delta method.

    Args:
        signal: The signal energy of each sample.
        noise: The noise energy of each sample.
        value_count: The number of values in all samples. With Gaussian values the relative
            variance of the ratio is 4 / `value_count`, which bounds the estimate from below.
    """
    sqnr = to_decibels(float(signal.sum()), float(noise.sum()))
    if not math.isfinite(sqnr):
        return SqnrEstimate(sqnr)
    influence = noise / noise.sum() - signal / signal.sum()
    variance = float(torch.dot(influence, influence)) * len(signal) / max(len(signal) - 1, 1)
    return SqnrEstimate(sqnr, _DECIBELS_PER_NEPER * math.sqrt(max(variance, 4 / value_count)))
