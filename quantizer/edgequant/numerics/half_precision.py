"""The error of float16 kernels, which also accumulate their dot products in float16.

Each of `n` additions rounds a partial sum, whose mean square is half that of the result. So the
error has `1 + n / 2` times the energy of one rounding of the result.
"""

import math

from torch import Tensor

# The mean square of the relative error of one rounding, over values of all magnitudes.
_RELATIVE_ROUNDING_NOISE = 2.0**-24.5


def round_to_half_precision(exact: Tensor, term_count: int) -> Tensor:
    """Return a float32 result with float16's overflow, and the error of `term_count` additions."""
    rounded = exact.half().float()
    if term_count == 1:
        return rounded
    # The result's own rounding error serves as a deterministic sample of the others.
    return exact.lerp(rounded, math.sqrt(1 + term_count / 2)).half().float()


def predict_relative_noise(term_count: int) -> float:
    """Return the energy of an op's error relative to that of its result."""
    return _RELATIVE_ROUNDING_NOISE * (1 + term_count / 2)
