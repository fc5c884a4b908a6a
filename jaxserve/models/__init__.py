"""Describes a model as data: its layers, its weights and its KV cache. Nothing here imports JAX."""
