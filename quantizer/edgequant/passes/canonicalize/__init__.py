"""Passes that give each op one canonical form."""
