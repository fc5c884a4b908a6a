"""The online softmax, in the registers of a warpgroup. Scores are kept in base 2."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve_kernels.attention.paged import MASK_VALUE, SoftmaxState
from jaxserve_kernels.mosaic import Layout, broadcast_column

# A query may see nothing of one split of a context. Its sum of weights is then 0, and otherwise at least about 1.
_MIN_WEIGHT_SUM = 2.0**-20


def initial_state(num_queries: int, dim: int, layout: Layout) -> SoftmaxState:
    return SoftmaxState(
        max_score=plgpu.layout_cast(jnp.full((num_queries,), MASK_VALUE, jnp.float32), layout.reduce(1)),
        weight_sum=plgpu.layout_cast(jnp.zeros((num_queries,), jnp.float32), layout.reduce(1)),
        weighted_values=plgpu.layout_cast(jnp.zeros((num_queries, dim), jnp.float32), layout),
    )


def update(state: SoftmaxState, scores: jax.Array, scale: jax.Array | float) -> tuple[jax.Array, SoftmaxState]:
    """Returns a block's weights and the new state. The caller must add `weights @ values` to that state."""
    max_score = jnp.maximum(state.max_score, scores.max(1) * scale)
    state_scale = jnp.exp2(state.max_score - max_score)
    weights = jnp.exp2(scores * scale - broadcast_column(max_score, scores.shape[1]))
    weight_sum = state.weight_sum * state_scale + weights.sum(1)
    weighted_values = state.weighted_values * broadcast_column(state_scale, state.weighted_values.shape[1])
    return weights, SoftmaxState(max_score, weight_sum, weighted_values)


def normalize(state: SoftmaxState, dtype: Any, value_scale: jax.Array | float = 1.0) -> jax.Array:
    """Returns the output of attention, once the state has seen all blocks."""
    factor = value_scale / jnp.maximum(state.weight_sum, _MIN_WEIGHT_SUM)
    return (state.weighted_values * broadcast_column(factor, state.weighted_values.shape[1])).astype(dtype)


def log_weight_sum(state: SoftmaxState) -> jax.Array:
    """Returns what the merge weighs this state's output by."""
    return state.max_score + jnp.log2(jnp.maximum(state.weight_sum, _MIN_WEIGHT_SUM))
