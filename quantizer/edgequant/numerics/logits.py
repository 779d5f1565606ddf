"""Measures of next-token logits against the float model's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .metrics import to_decibels


@dataclass(frozen=True)
class LogitScores:
    """The means over all scored positions.

    Attributes:
        kl_divergence: Of the quantized distribution from the float one, in nats.
        top1_agreement: The fraction of positions with the same most likely token.
        sqnr: Of the logits less their mean at each position, in dB.
        perplexity: Of the quantized model on the text, if every position has logits.
        float_perplexity: Likewise, of the float model.
    """

    kl_divergence: float
    top1_agreement: float
    sqnr: float
    perplexity: float | None = None
    float_perplexity: float | None = None


def compare_logits(expected: Tensor, actual: Tensor, tokens: Tensor | None) -> dict[str, Tensor]:
    """Return the terms of `LogitScores` for each position, for `summarize_logits`.

    Args:
        expected: The float logits, as [..., position, token].
        actual: The quantized logits.
        tokens: The input at each position, or `None` if the logits are not those of all positions.
    """
    expected, actual = expected.float().log_softmax(-1), actual.float().log_softmax(-1)
    error = expected - actual
    terms = {
        "kl": expected.exp().mul_(error).where(expected.isfinite(), 0).sum(-1),
        "agreement": (expected.argmax(-1) == actual.argmax(-1)).float(),
        "signal": expected.var(-1),
        "noise": error.var(-1),
    }
    if tokens is not None:
        targets = tokens.reshape(expected.shape[:-1])[..., 1:, None].long()
        terms["float_loss"] = -expected[..., :-1, :].gather(-1, targets)
        terms["loss"] = -actual[..., :-1, :].gather(-1, targets)
    return {name: values.flatten().cpu() for name, values in terms.items()}


def summarize_logits(samples: Sequence[dict[str, Tensor]]) -> LogitScores:
    """Return the scores of all `samples`, which are results of `compare_logits`."""
    means = {name: torch.cat([x[name] for x in samples]).double().mean() for name in samples[0]}
    perplexities = [float(means[name].exp()) for name in ("loss", "float_loss") if name in means]
    return LogitScores(
        float(means["kl"].clamp(min=0).nan_to_num(math.inf, math.inf)),
        float(means["agreement"]),
        to_decibels(float(means["signal"]), float(means["noise"])),
        *perplexities,
    )


class DivergenceMetric:
    """Makes the sensitivities of a model's tensors predict the mean KL divergence of its logits."""

    def scale_direction(self, expected: Tensor, signs: Tensor) -> Tensor:
        """Return a `d` for which `(d * error).sum() ** 2` is the divergence on average.

        For a small error of the logits, the divergence is `error^T F error / 2`, with the Fisher
        matrix `F = diag(p) - p p^T`. So the covariance of `d` is proportional to `F`.
        """
        probabilities = expected.float().softmax(-1)
        direction = probabilities.sqrt().mul_(signs)
        direction.addcmul_(probabilities, direction.sum(-1, keepdim=True), value=-1)
        return direction.div_(math.sqrt(2 * expected.shape[:-1].numel()))
