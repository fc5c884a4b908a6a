"""The gated MLP."""

import jax
from flax import nnx

from jaxserve.layers.linear import FusedLinear, Linear
from jaxserve.layers.runtime import Parameters, Runtime
from jaxserve.models.mlp import MlpSpec


class Mlp(nnx.Module):
    def __init__(self, spec: MlpSpec, parameters: Parameters, runtime: Runtime) -> None:
        self.gate_up = FusedLinear(parameters.under("gate_up"), runtime)
        self.down = Linear(parameters.under("down"), runtime)
        self.activation = spec.activation
        self.runtime = runtime

    def __call__(self, x: jax.Array, cache: None, inputs: None, lora_mask: jax.Array | None) -> tuple[jax.Array, None]:
        """x is [tokens, hidden]. An MLP has no cache, and needs no other inputs."""
        return self.down(self._activate(x, lora_mask), lora_mask), None

    def partial_sums(self, x: jax.Array, lora_mask: jax.Array | None) -> jax.Array:
        """Returns each device's part of the result, as [devices, tokens, hidden]."""
        return self.down.partial_sums(self._activate(x, lora_mask), lora_mask)

    def _activate(self, x: jax.Array, lora_mask: jax.Array | None) -> jax.Array:
        num_tokens = len(x)
        tp = self.runtime.mesh.size
        gate_up = self.gate_up(x, lora_mask, tp).reshape(num_tokens, tp, 2, -1)
        return self.runtime.rowwise.activate(gate_up, self.activation).reshape(num_tokens, -1)
