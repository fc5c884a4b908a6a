"""RMS normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.layers.runtime import Parameters, Runtime
from jaxserve.models.weights import NormSpec


class RmsNorm(nnx.Module):
    """Without a spec, it passes its input on unchanged."""

    def __init__(self, spec: NormSpec | None, parameters: Parameters, name: str, runtime: Runtime) -> None:
        self.scale = nnx.Param(parameters.get(name)) if spec and spec.tensor else None
        self.eps = spec.eps if spec else None
        self.offset = spec.offset if spec else 0.0
        self.runtime = runtime

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.eps is None:
            return x
        scale = jnp.ones(x.shape[-1], x.dtype) if self.scale is None else self.scale[...]
        return self.runtime.rowwise.rms_norm(x, scale, self.eps, self.offset)
