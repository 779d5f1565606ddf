"""Passes that reduce the cost of a float graph."""
