"""Simulation of quantized graphs, and comparison with the float model."""
