"""Tools for saved `.pte` programs: `inspect`, `evaluate` and `benchmark`."""
