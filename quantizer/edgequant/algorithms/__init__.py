"""Post-training algorithms: values that `quantize(algorithms=...)` runs in order."""

from .base import Algorithm
from .bias_correction import BiasCorrection
from .equalization import Equalization
from .gptq import GPTQ
from .ranges import MinMaxRanges, SensitivityWeightedRanges
from .scale_alignment import ScaleAlignment

__all__ = [
    "DEFAULT_ALGORITHMS",
    "GPTQ",
    "Algorithm",
    "BiasCorrection",
    "Equalization",
    "MinMaxRanges",
    "ScaleAlignment",
    "SensitivityWeightedRanges",
]

DEFAULT_ALGORITHMS: tuple[Algorithm, ...] = (
    Equalization(),
    SensitivityWeightedRanges(),
    ScaleAlignment(),
    GPTQ(),
    BiasCorrection(),
)
