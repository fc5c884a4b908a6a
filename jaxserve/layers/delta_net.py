"""Gated delta-net over a ragged batch and a pool of recurrent states."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.layers.linear import FusedLinear, Linear
from jaxserve.layers.runtime import CACHE_AXES, Parameters, Runtime
from jaxserve.models.delta_net import DeltaNetSpec
from jaxserve_kernels.delta_net.interface import DeltaNetInputs, StatePool
from jaxserve_sharding.mesh import spec as partition_spec


class DeltaNet(nnx.Module):
    def __init__(self, spec: DeltaNetSpec, parameters: Parameters, runtime: Runtime) -> None:
        self.qkvz = FusedLinear(parameters.under("qkvz"), runtime)
        self.ba = FusedLinear(parameters.under("ba"), runtime)
        self.conv = nnx.Param(parameters.get("conv"))
        self.log_rates = nnx.Param(parameters.get("log_rates"))
        self.step_biases = nnx.Param(parameters.get("step_biases"))
        self.norm_scale = nnx.Param(parameters.get("norm"))
        self.output = Linear(parameters.under("output"), runtime)
        self.eps = spec.norm.eps
        self.shape = spec.cache(runtime.mesh.size)
        self.runtime = runtime

    def __call__(
        self, x: jax.Array, pool: StatePool, plan: Any, lora_mask: jax.Array | None
    ) -> tuple[jax.Array, StatePool]:
        """x is [tokens, hidden]. Returns the output, and the pool with the states after these tokens in it."""
        num_tokens = len(x)
        key_heads = self.shape.key_heads * self.runtime.mesh.size
        inputs = DeltaNetInputs(
            qkvz=self.qkvz(x, lora_mask, key_heads),
            ba=self.ba(x, lora_mask, key_heads, jnp.float32).reshape(num_tokens, key_heads, 2, -1),
            conv=self.conv[...].reshape(key_heads, self.shape.channels, -1),
            log_rates=self.log_rates[...].reshape(key_heads, -1),
            step_biases=self.step_biases[...].reshape(key_heads, -1),
            norm_scale=self.norm_scale[...],
        )

        by_head: Any = partition_spec("kv_heads")
        by_token_and_head: Any = partition_spec(None, "kv_heads")
        whole: Any = partition_spec()
        input_specs = DeltaNetInputs(by_token_and_head, by_token_and_head, by_head, by_head, by_head, whole)
        mixed, pool = jax.shard_map(
            self._run_local_heads,
            mesh=self.runtime.mesh,
            in_specs=(input_specs, partition_spec(*CACHE_AXES), whole),
            out_specs=(by_token_and_head, partition_spec(*CACHE_AXES)),
            check_vma=False,
        )(inputs, pool, plan)
        return self.output(mixed.reshape(num_tokens, -1), lora_mask), pool

    def _run_local_heads(self, inputs: DeltaNetInputs, pool: StatePool, plan: Any) -> tuple[jax.Array, StatePool]:
        backend = self.runtime.kernels.delta_net[self.shape]
        return backend.run(inputs, pool, plan, shape=self.shape, eps=self.eps)
