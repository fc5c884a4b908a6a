"""Matmuls with quantised weights: the weights' layout, XLA's version, and a Pallas kernel for small batches."""
