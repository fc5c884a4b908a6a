"""The Flax model, and the list of its weights, which needs no JAX."""
