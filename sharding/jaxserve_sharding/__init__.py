"""How a model is spread over devices. Knows no server, and only `mesh` imports JAX."""
