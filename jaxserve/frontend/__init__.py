"""Prompts in, text out. All that must outlive an engine lives here, so nothing here imports JAX."""
