"""Rewrites the JSON schemas that users send into ones that llguidance enforces exactly."""
