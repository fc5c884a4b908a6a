"""Works out how a model fits in device memory. Nothing here imports JAX."""
