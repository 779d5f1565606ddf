"""Lowering, verification and program files."""
