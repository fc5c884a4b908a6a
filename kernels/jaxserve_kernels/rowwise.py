"""The norm and the activation between a layer's matmuls, in XLA. Both compute in float32, and round once."""

from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp

from jaxserve_kernels.activation import Activation


class Rowwise(Protocol):
    def rms_norm(self, x: jax.Array, scale: jax.Array, eps: float, offset: float = 0.0) -> jax.Array:
        """Normalises the last axis of x, and multiplies it by `scale + offset`."""

    def activate(self, x: jax.Array, activation: Activation) -> jax.Array:
        """x is [..., 2, width]: the gate, and what it multiplies."""


@dataclass(frozen=True)
class XlaRowwise:
    def rms_norm(self, x: jax.Array, scale: jax.Array, eps: float, offset: float = 0.0) -> jax.Array:
        wide = x.astype(jnp.float32)
        mean_square = jnp.square(wide).mean(-1, keepdims=True)
        normed = wide * jax.lax.rsqrt(mean_square + eps)
        if offset:
            scale = scale.astype(jnp.float32) + offset
        return (normed * scale).astype(x.dtype)

    def activate(self, x: jax.Array, activation: Activation) -> jax.Array:
        wide = x.astype(jnp.float32)
        gate = wide[..., 0, :]
        up = wide[..., 1, :]
        if activation.limit is not None:
            gate = jnp.minimum(gate, activation.limit)
            up = jnp.clip(up, -activation.limit, activation.limit)
        if activation.up_offset:
            up += activation.up_offset
        logit = activation.slope * gate
        if activation.cubic:
            logit += activation.cubic * gate**3
        return (gate * jax.nn.sigmoid(logit) * up).astype(x.dtype)
