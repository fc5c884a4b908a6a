"""The layers through which an EAGLE-3 head takes in the target's hidden states."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.layers.attention import Attention
from jaxserve.layers.linear import Linear
from jaxserve.layers.norm import RmsNorm
from jaxserve.layers.runtime import Parameters, Runtime
from jaxserve.models.attention import AttentionSpec
from jaxserve.models.eagle3 import Eagle3Spec
from jaxserve.models.spec import Residual
from jaxserve_sharding.mesh import sharding


class FeatureProjection(nnx.Module):
    """Joins the hidden states from several of the target's layers into one."""

    def __init__(self, spec: Eagle3Spec, parameters: Parameters, runtime: Runtime) -> None:
        self.input_norm = RmsNorm(spec.input_norm, parameters, "input_norm", runtime)
        norms = []
        for index, norm in enumerate(spec.feature_norms):
            norms.append(RmsNorm(norm, parameters, f"feature_norms.{index}", runtime))
        self.feature_norms = nnx.List(norms)
        self.fc = Linear(parameters.under("fc"), runtime)

    def __call__(self, features: jax.Array) -> jax.Array:
        """`features` is [tokens, layers * hidden]."""
        features = self.input_norm(features)
        if self.feature_norms:
            parts = jnp.split(features, len(self.feature_norms), axis=1)
            features = jnp.concatenate([norm(part) for norm, part in zip(self.feature_norms, parts, strict=True)], 1)
        return self.fc(features)


class Eagle3Block(nnx.Module):
    """A head's first block. It attends over both of its inputs, and adds the result to the hidden state."""

    def __init__(
        self, spec: Residual, eagle: Eagle3Spec, parameters: Parameters, prefix: str, runtime: Runtime, page_size: int
    ) -> None:
        assert isinstance(spec.body, AttentionSpec)
        self.embedding_norm = RmsNorm(spec.pre_norm, parameters.under(prefix), "pre_norm", runtime)
        self.hidden_norm = RmsNorm(eagle.hidden_norm, parameters.under("eagle"), "hidden_norm", runtime)
        self.attention = Attention(spec.body, parameters.under(prefix), runtime, page_size)
        self.norm_before_residual = eagle.norm_before_residual
        self.replicated = sharding(runtime.mesh)

    def __call__(self, x: jax.Array, cache: Any, inputs: Any, lora_mask: jax.Array | None) -> tuple[jax.Array, Any]:
        """x is [tokens, 2 * hidden]: each token's embedding, and the hidden state of the token before it."""
        embeddings, hidden = jnp.split(x, 2, axis=1)
        normed = self.hidden_norm(hidden)
        both = jnp.concatenate([self.embedding_norm(embeddings), normed], axis=1)
        update, cache = self.attention(both, cache, inputs, lora_mask)
        residual = normed if self.norm_before_residual else hidden
        return jax.lax.with_sharding_constraint(residual + update, self.replicated), cache
