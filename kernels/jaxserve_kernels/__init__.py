"""Device kernels, each beside a plain XLA version with the same signature. Knows no server."""
