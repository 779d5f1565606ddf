"""The description of a backend, and the target registry."""
