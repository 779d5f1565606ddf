"""Quantization arithmetic on tensors."""
