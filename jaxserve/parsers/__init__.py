"""Parses a model's output as it streams."""
