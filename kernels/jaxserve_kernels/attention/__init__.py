"""Causal attention for a ragged batch over a paged KV cache. Each backend implements `paged.AttentionBackend`."""
