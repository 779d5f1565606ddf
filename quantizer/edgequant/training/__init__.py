"""Quantization-aware training that continues from a converted graph."""
