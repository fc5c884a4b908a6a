"""Decides which tokens each step computes. Nothing here imports JAX."""
