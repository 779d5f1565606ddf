"""Cross-layer equalization."""

from .algorithm import Equalization

__all__ = ["Equalization"]
