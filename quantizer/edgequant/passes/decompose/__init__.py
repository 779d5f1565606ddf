"""Passes that express an op in ops that a backend supports."""
