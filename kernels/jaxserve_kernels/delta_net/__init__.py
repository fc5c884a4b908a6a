"""Gated delta-net: a recurrent layer that keeps a state for each request in place of a KV cache."""
