"""Per-layer embeddings, and the body that takes one layer's part of them."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.layers.linear import Linear
from jaxserve.layers.norm import RmsNorm
from jaxserve.layers.runtime import Parameters, Runtime
from jaxserve.models.per_layer_inputs import PerLayerEmbeddingSpec, PerLayerInputSpec


class PerLayerEmbedding(nnx.Module):
    def __init__(self, spec: PerLayerEmbeddingSpec, parameters: Parameters, runtime: Runtime) -> None:
        self.table = nnx.Param(parameters.get("table.weight"))
        self.projection = Linear(parameters.under("projection"), runtime)
        self.norm = RmsNorm(spec.norm, parameters, "norm", runtime)
        self.size = spec.norm.size

    def __call__(self, token_ids: jax.Array, embedded: jax.Array, lora_mask: jax.Array | None) -> jax.Array:
        """Returns [tokens, layers, size]."""
        num_tokens, hidden_size = embedded.shape
        looked_up = self.table[...][token_ids].reshape(num_tokens, -1, self.size) * self.size**0.5
        projected = self.projection(embedded, lora_mask).reshape(looked_up.shape) * hidden_size**-0.5
        return (self.norm(projected) + looked_up) * 2**-0.5


class PerLayerInput(nnx.Module):
    def __init__(self, spec: PerLayerInputSpec, parameters: Parameters, runtime: Runtime) -> None:
        self.gate = Linear(parameters.under("gate"), runtime)
        self.projection = Linear(parameters.under("projection"), runtime)
        self.activation = spec.activation
        self.runtime = runtime

    def __call__(
        self, x: jax.Array, cache: None, layer_input: jax.Array, lora_mask: jax.Array | None
    ) -> tuple[jax.Array, None]:
        gate_and_input = jnp.stack([self.gate(x, lora_mask), layer_input], axis=1)
        return self.projection(self.runtime.rowwise.activate(gate_and_input, self.activation), lora_mask), None
