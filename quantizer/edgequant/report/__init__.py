"""The report of a quantization: one data model, with text, JSON and HTML views."""

from .views import Report

__all__ = ["Report"]
