"""Loads a running server, and measures its replies."""
