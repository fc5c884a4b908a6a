"""The one-step form of the gated delta rule in plain XLA: the reference for the Pallas kernel."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve_kernels.attention.paged import set_rows, take
from jaxserve_kernels.delta_net.interface import NO_STATE
from jaxserve_kernels.delta_net.work import StepRow, Steps


class RuleInputs(NamedTuple):
    """What the delta rule takes of each token, in float32."""

    queries: jax.Array  # [tokens, key_heads, key_dim], already divided by sqrt(key_dim).
    keys: jax.Array  # [tokens, key_heads, key_dim]
    values: jax.Array  # [tokens, key_heads, group, value_dim]
    log_decays: jax.Array  # [tokens, key_heads, group]
    betas: jax.Array  # [tokens, key_heads, group]


def run_steps(inputs: RuleInputs, matrices: jax.Array, steps: Steps) -> tuple[jax.Array, jax.Array]:
    """Returns the outputs, in the shape of the values, and the updated matrices. Other tokens' outputs are undefined.

    All rows take their first token at once, then those with a draft take that, and so on.
    """
    rows = StepRow(*steps.table.T)
    head_shape = inputs.values.shape[1:]

    def take_step(index: jax.Array, carry: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        state, outputs, matrices = carry  # The state is [rows, key_heads, group, value_dim, key_dim].
        tokens = rows.first_token + index
        query, key, value, log_decay, beta = (take(array, tokens) for array in inputs)
        query = query[:, :, None, None]
        key = key[:, :, None, None]

        state *= jnp.exp(log_decay)[..., None, None]
        correction = beta[..., None] * (value - (state * key).sum(-1))
        state += correction[..., None] * key

        has_token = index < rows.size
        outputs = set_rows(outputs, tokens, (state * query).sum(-1), has_token)
        destinations = take(steps.destinations, tokens)
        is_stored = has_token & (destinations != NO_STATE)
        return state, outputs, set_rows(matrices, destinations, state.reshape(-1, *matrices.shape[1:]), is_stored)

    state = jnp.where(rows.source[:, None, None] != NO_STATE, take(matrices, rows.source), 0)
    state = state.reshape(len(state), *head_shape, -1)
    _, outputs, matrices = lax.fori_loop(
        0, rows.size.max(), take_step, (state, jnp.zeros_like(inputs.values), matrices)
    )
    return outputs, matrices
