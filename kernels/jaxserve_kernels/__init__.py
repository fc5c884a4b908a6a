"""Attention and matmul kernels, each beside a plain XLA version with the same signature. It imports no server code."""
