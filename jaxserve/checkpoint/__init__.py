"""Finds, checks and loads checkpoints. Only `loader` imports JAX."""
