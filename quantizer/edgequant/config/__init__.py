"""Recipes and constraints."""
