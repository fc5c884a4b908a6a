"""The norm and the activation between a layer's matmuls, in XLA. Both compute in float32, and round once."""

from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp


class Rowwise(Protocol):
    def rms_norm(self, x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
        """Normalises the last axis of x, and multiplies it by `scale`."""

    def gated_silu(self, x: jax.Array) -> jax.Array:
        """x is [..., 2, width]. Returns SiLU of the first part times the second."""


@dataclass(frozen=True)
class XlaRowwise:
    def rms_norm(self, x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
        wide = x.astype(jnp.float32)
        mean_square = jnp.square(wide).mean(-1, keepdims=True)
        normed = wide * jax.lax.rsqrt(mean_square + eps)
        return (normed * scale).astype(x.dtype)

    def gated_silu(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        return (jax.nn.silu(wide[..., 0, :]) * wide[..., 1, :]).astype(x.dtype)
