"""The router of a mixture of experts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxserve.layers.linear import Linear
from jaxserve.layers.norm import RmsNorm
from jaxserve.layers.runtime import Parameters, Runtime
from jaxserve.models.experts import RouterSpec


class Routing(NamedTuple):
    experts: jax.Array  # [tokens, top_k]
    weights: jax.Array  # [tokens, top_k], in float32.


class Router(nnx.Module):
    def __init__(self, spec: RouterSpec, parameters: Parameters, runtime: Runtime) -> None:
        self.norm = RmsNorm(spec.norm, parameters, "norm", runtime)
        self.linear = Linear(parameters.under("linear"), runtime)
        self.selection_bias = nnx.Param(parameters.get("selection_bias")) if spec.selection_bias else None
        self.expert_scales = nnx.Param(parameters.get("expert_scales")) if spec.expert_scales else None
        self.top_k = spec.top_k
        self.scoring = spec.scoring
        self.renormalize = spec.renormalize
        self.logit_scale = spec.logit_scale
        self.num_groups = spec.num_groups
        self.top_groups = spec.top_groups
        self.weight_scale = spec.weight_scale

    def __call__(self, x: jax.Array, lora_mask: jax.Array | None) -> Routing:
        logits = self.linear(self.norm(x), lora_mask, jnp.float32) * self.logit_scale
        if self.scoring == "softmax" and self.renormalize and self._chooses_by_logits:
            # This is the same as what follows, with fewer kernels.
            chosen_logits, experts = lax.top_k(logits, self.top_k)
            weights = jax.nn.softmax(chosen_logits)
        else:
            scores = jax.nn.softmax(logits) if self.scoring == "softmax" else jax.nn.sigmoid(logits)
            _, experts = lax.top_k(self._merits(scores), self.top_k)
            weights = jnp.take_along_axis(scores, experts, axis=1)
            if self.renormalize:
                weights /= weights.sum(1, keepdims=True) + 1e-20
        if self.expert_scales is not None:
            weights *= self.expert_scales[...][experts]
        return Routing(experts, weights * self.weight_scale)

    @property
    def _chooses_by_logits(self) -> bool:
        return self.selection_bias is None and self.top_groups == self.num_groups

    def _merits(self, scores: jax.Array) -> jax.Array:
        """Returns what the experts are chosen by: their scores with the bias, and -inf outside the best groups."""
        if self.selection_bias is not None:
            scores = scores + self.selection_bias[...]
        if self.top_groups == self.num_groups:
            return scores
        by_group = scores.reshape(len(scores), self.num_groups, -1)
        best_two, _ = lax.top_k(by_group, 2)
        _, groups = lax.top_k(best_two.sum(2), self.top_groups)
        is_open = (groups[:, :, None] == jnp.arange(self.num_groups)).any(1)
        return jnp.where(is_open[:, :, None], by_group, -jnp.inf).reshape(scores.shape)
