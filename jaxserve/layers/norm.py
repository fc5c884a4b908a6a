"""RMS normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.layers.runtime import Parameters
from jaxserve.models.weights import NormSpec


class RmsNorm(nnx.Module):
    """Without a spec, it passes its input on unchanged."""

    def __init__(self, spec: NormSpec | None, parameters: Parameters, name: str) -> None:
        self.scale = nnx.Param(parameters.get(name)) if spec else None
        self.eps = spec.eps if spec else 0.0

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.scale is None:
            return x
        wide = x.astype(jnp.float32)
        mean_square = jnp.square(wide).mean(-1, keepdims=True)
        normed = wide * jax.lax.rsqrt(mean_square + self.eps)
        return (normed * self.scale[...]).astype(x.dtype)
