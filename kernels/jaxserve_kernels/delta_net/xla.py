"""Gated delta-net in XLA: the convolution, the two forms of the delta rule, and the gated norm."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve_kernels.attention.paged import set_rows, take
from jaxserve_kernels.delta_net import chunked, one_step, work
from jaxserve_kernels.delta_net.interface import NO_STATE, UNIT_LENGTH_EPS, DeltaNetInputs, Segments, StatePool
from jaxserve_kernels.delta_net.one_step import RuleInputs
from jaxserve_kernels.delta_net.shapes import DeltaNetShape
from jaxserve_kernels.delta_net.work import Chunks, DeltaNetPlan, Steps

RunSteps = Callable[[RuleInputs, jax.Array, Steps], tuple[jax.Array, jax.Array]]
RunChunks = Callable[[RuleInputs, jax.Array, jax.Array, Chunks], tuple[jax.Array, jax.Array]]


@dataclass(frozen=True)
class XlaDeltaNet:
    """The Pallas backend is this one, with its kernels for the two forms."""

    run_steps: RunSteps = one_step.run_steps
    run_chunks: RunChunks = chunked.run_chunks
    steps_only_tokens: int = 0  # A batch of up to this many tokens has no chunked form.

    def plan(self, segments: Segments, *, tokens: int) -> DeltaNetPlan:
        return work.make_plan(segments, tokens, steps_only=tokens <= self.steps_only_tokens)

    def run(
        self, inputs: DeltaNetInputs, pool: StatePool, plan: DeltaNetPlan, *, shape: DeltaNetShape, eps: float
    ) -> tuple[jax.Array, StatePool]:
        dtype = inputs.qkvz.dtype
        mixed, tails = _convolve(inputs.qkvz[..., : shape.channels], inputs.conv, pool.tails, plan)
        rule_inputs = _rule_inputs(jax.nn.silu(mixed), inputs, shape)

        outputs, matrices = self.run_steps(rule_inputs, pool.matrices, plan.steps)
        if plan.chunks:
            outputs, matrices = self.run_chunks(rule_inputs, outputs, matrices, plan.chunks)

        gates = inputs.qkvz[..., shape.channels :].reshape(outputs.shape).astype(jnp.float32)
        normed = outputs * lax.rsqrt(jnp.square(outputs).mean(-1, keepdims=True) + eps)
        gated = (normed * inputs.norm_scale * jax.nn.silu(gates)).reshape(len(outputs), shape.value_heads, -1)
        return jnp.where(plan.is_real[:, None, None], gated, 0).astype(dtype), StatePool(matrices, tails)


def _convolve(x: jax.Array, weights: jax.Array, tails: jax.Array, plan: DeltaNetPlan) -> tuple[jax.Array, jax.Array]:
    """x is [tokens, key_heads, channels]. Returns its causal convolution in float32, and the updated tails."""
    tail_length = weights.shape[2] - 1
    sources = plan.row_sources
    # Without the barrier, XLA reads the pool in the kernel that writes it, and so copies all of it first.
    row_tails = lax.optimization_barrier(jnp.where(sources[:, None] != NO_STATE, take(tails, sources), 0))
    row_tails = row_tails.reshape(-1, *x.shape[1:])

    def inputs_before(tokens: jax.Array, distance: int) -> jax.Array:
        """Those that came before the row's first token are in its tail."""
        offsets = take(plan.offsets, tokens) - distance
        from_tail = take(row_tails, (take(plan.rows, tokens) + 1) * tail_length + offsets)
        return jnp.where(offsets[:, None, None] >= 0, take(x, tokens - distance), from_tail)

    weights = weights.astype(jnp.float32)
    mixed = x * weights[..., -1]
    for distance in range(1, tail_length + 1):
        mixed += inputs_before(jnp.arange(len(x)), distance) * weights[..., -1 - distance]

    latest = [inputs_before(plan.segment_ends, distance) for distance in reversed(range(tail_length))]
    new_tails = jnp.stack(latest, axis=1).reshape(-1, tails.shape[1])
    destinations = plan.segment_destinations
    return mixed, set_rows(tails, destinations, new_tails, destinations != NO_STATE)


def _rule_inputs(mixed: jax.Array, inputs: DeltaNetInputs, shape: DeltaNetShape) -> RuleInputs:
    queries, keys, values = jnp.split(mixed, [shape.key_dim, 2 * shape.key_dim], axis=2)
    return RuleInputs(
        queries=_to_unit_length(queries) * shape.key_dim**-0.5,
        keys=_to_unit_length(keys),
        values=values.reshape(len(values), shape.key_heads, shape.group, shape.value_dim),
        log_decays=-jnp.exp(inputs.log_rates) * jax.nn.softplus(inputs.ba[:, :, 1] + inputs.step_biases),
        betas=jax.nn.sigmoid(inputs.ba[:, :, 0]),
    )


def _to_unit_length(x: jax.Array) -> jax.Array:
    return x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + UNIT_LENGTH_EPS)
