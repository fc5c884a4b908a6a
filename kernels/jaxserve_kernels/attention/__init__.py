"""Causal attention for a ragged batch over a paged KV pool. `paged.Attention` is what every version offers."""
