"""Handles tool calls in prompts, in grammars and in replies. `registry.py` says how to add a format."""
