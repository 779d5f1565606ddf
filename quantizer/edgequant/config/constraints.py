"""What a quantized model must satisfy."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..errors import EdgequantError

# The default lower bound on the SQNR of each output.
DEFAULT_MIN_SQNR = 20.0
# The default upper bound on the KL divergence of a language model, in nats.
DEFAULT_MAX_KL = 0.15

# Scores a model that it can call; higher is better.
type Metric = Callable[..., float]


@dataclass(frozen=True)
class Constraints:
    """The requirements of a mixed-precision search.

    Attributes:
        min_sqnr: The lower bound on each output's SQNR in dB, or `None`.
        metric: A task score of a callable model, or `None`.
        max_drop: How far `metric` may fall below the float model's score.
        max_kl: If set, logits are judged by their KL divergence, and `min_sqnr` is this in dB.
    """

    min_sqnr: float | None = DEFAULT_MIN_SQNR
    metric: Metric | None = None
    max_drop: float = 0.0
    max_kl: float | None = None

    @property
    def is_empty(self) -> bool:
        return self.min_sqnr is None and self.metric is None

    def limit_divergence(self, max_kl: float) -> Constraints:
        """Return these constraints with a bound on the KL divergence in place of the SQNR's."""
        if not 0 < max_kl < math.inf:
            raise EdgequantError(f"max_kl must be a positive number, not {max_kl!r}.")
        return replace(self, min_sqnr=-10 * math.log10(max_kl), max_kl=max_kl)

    def describe_accuracy_limit(self) -> str:
        """Return how an inaccurate output relates to its bound."""
        if self.max_kl is not None:
            return f"above max_kl={self.max_kl:g}"
        return f"below min_sqnr={self.min_sqnr:g}"
