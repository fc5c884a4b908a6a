"""The Flax modules that compute a model."""
