"""Decides which pages of the KV cache each request holds. Nothing here imports JAX."""
