"""Accumulates the metrics of one output over a dataset, in bounded memory."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from ..numerics.metrics import compute_energies, to_decibels
from ..numerics.output_metric import OutputMetric

# The first samples, up to these limits, determine the offset and the parts of `OutputMetric`.
_MAX_BUFFERED_SAMPLES = 256
_MAX_BUFFERED_BYTES = 2**28
# Outputs with these names are not class scores, whatever their shape.
_FEATURE_NAME = re.compile("embed|hidden|feature|pool|box", re.IGNORECASE)


@dataclass(frozen=True)
class OutputMetrics:
    """One output of the program against the float model's. What does not apply is `None`.

    Attributes:
        sqnr: In dB, as `quantize` reports it: of the worst part, without constant offsets.
        whole_tensor_sqnr: In dB, over all values.
        cosine_similarity: The mean over the samples.
        top1_agreement: The fraction of equal argmax indices, or of equal integer values.
        kl_divergence: The mean KL(float || program) in nats, after a softmax for logits.
    """

    sqnr: float | None = None
    whole_tensor_sqnr: float | None = None
    cosine_similarity: float | None = None
    top1_agreement: float | None = None
    kl_divergence: float | None = None


class OutputComparison:
    """Compares one output, sample by sample.

    Args:
        name: The output's name.
        dynamic_axes: The axes whose size can vary between samples.
    """

    def __init__(self, name: str, dynamic_axes: Collection[int]) -> None:
        self._dynamic_axes = dynamic_axes
        self._may_be_scores = not _FEATURE_NAME.search(name)
        self._buffer: list[tuple[Tensor, Tensor]] = []
        self._metric: OutputMetric | None = None
        self._part_energies = torch.zeros(())
        self._signal = self._noise = 0.0
        self._cosine, self._agreement, self._divergence = _Mean(), _Mean(), _Mean()

    def add_sample(self, expected: Tensor, actual: Tensor) -> float:
        """Add one sample's outputs, which have one shape, and return their SQNR in dB."""
        if not expected.is_floating_point():
            self._agreement.add_values(expected == actual)
            return math.inf if torch.equal(expected, actual) else -math.inf
        expected, actual = expected.float(), actual.float()
        signal, noise = compute_energies(expected, actual)
        self._signal += signal
        self._noise += noise
        is_finite = expected.isfinite()
        self._cosine.add_values(
            torch.cosine_similarity(expected[is_finite].double(), actual[is_finite].double(), dim=0)
        )
        if self._may_be_scores and expected.dim() in (2, 3) and expected.shape[-1] > 1:
            self._agreement.add_values(expected.argmax(-1) == actual.argmax(-1))
            self._divergence.add_values(_compute_kl_divergence(expected, actual))

        self._buffer.append((expected, actual))
        is_full = len(self._buffer) >= min(
            _MAX_BUFFERED_SAMPLES, _MAX_BUFFERED_BYTES / max(2 * expected.nbytes, 1)
        )
        if self._metric or is_full:
            self._flush_buffer()
        return to_decibels(signal, noise)

    def compute_metrics(self) -> OutputMetrics:
        """Return the metrics over all samples so far."""
        self._flush_buffer()
        if self._metric is None:
            return OutputMetrics(top1_agreement=self._agreement.value)
        return OutputMetrics(
            sqnr=min(
                to_decibels(signal, noise) for signal, noise, _ in self._part_energies.tolist()
            ),
            whole_tensor_sqnr=to_decibels(self._signal, self._noise),
            cosine_similarity=self._cosine.value,
            top1_agreement=self._agreement.value,
            kl_divergence=self._divergence.value,
        )

    def _flush_buffer(self) -> None:
        if not self._buffer:
            return
        if self._metric is None:
            self._metric = OutputMetric([x for x, _ in self._buffer], self._dynamic_axes)
        for expected, actual in self._buffer:
            self._part_energies = self._part_energies + self._metric.measure(expected, actual)
        self._buffer.clear()


class _Mean:
    def __init__(self) -> None:
        self._total, self._count = 0.0, 0

    def add_values(self, values: Tensor) -> None:
        self._total += float(values.double().sum())
        self._count += values.numel()

    @property
    def value(self) -> float | None:
        return self._total / self._count if self._count else None


def _compute_kl_divergence(expected: Tensor, actual: Tensor) -> Tensor:
    """Return KL(expected || actual) along the last axis, for logits or probabilities."""
    expected, actual = expected.double(), actual.double()
    if expected.min() >= 0 and ((expected.sum(-1) - 1).abs() < 1e-3).all():
        # Quantization rounds small probabilities to 0, where the divergence would be infinite.
        expected, actual = expected.log(), actual.clamp(min=1e-12).log()
    log_p, log_q = expected.log_softmax(-1), actual.log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).where(log_p > -math.inf, 0).sum(-1)
