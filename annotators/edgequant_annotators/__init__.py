"""How each op is quantized, as values that a target lists. This package imports only torch."""

from .annotator import Annotator, Condition, mover, unary
from .eligibility import Verdict, is_ok_for_quantization
from .roles import Activation, Bias, SameAs, Weight

__all__ = [
    "Activation",
    "Annotator",
    "Bias",
    "Condition",
    "SameAs",
    "Verdict",
    "Weight",
    "is_ok_for_quantization",
    "mover",
    "unary",
]
