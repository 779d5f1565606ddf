"""Activation statistics and range estimation."""
