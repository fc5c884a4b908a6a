"""The arrays that stay on a stage's devices between steps, apart from the weights. Programs update them in place."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback

from jaxserve_kernels.delta_net.interface import StatePool


class SlotState(NamedTuple):
    """What the device knows of each running request. There is one extra slot, which takes the writes of padding."""

    page_table: jax.Array  # [cache groups * (slots + 1), columns]: the tables of all groups, one below the other.
    recent_tokens: jax.Array  # [slots + 1, ring]: the latest sampled tokens and drafts, by position modulo the ring.
    options: jax.Array  # [slots + 1, words]
    num_accepted: jax.Array  # [slots + 1]: the drafts that were accepted in each slot's latest row.
    shift: jax.Array  # [slots + 1]: how much later that row starts than the host assumed.
    row_states: jax.Array  # [slots + 1, 1 + drafts]: the recurrent state after each token of that row.

    def table_lines(self, group: jax.Array, slot: jax.Array) -> jax.Array:
        """Returns the line of `page_table` that a slot has in a cache group."""
        return group * len(self.options) + slot

    def token_at(self, slots: jax.Array, positions: jax.Array) -> jax.Array:
        """A request may run for one step after it sampled NOT_A_NUMBER, before the host hears of that. It reads a 0."""
        return jnp.maximum(self.recent_tokens[slots, positions % self.recent_tokens.shape[1]], 0)

    def with_tokens(self, slots: jax.Array, positions: jax.Array, tokens: jax.Array) -> "SlotState":
        columns = positions % self.recent_tokens.shape[1]
        return self._replace(recent_tokens=self.recent_tokens.at[slots, columns].set(tokens))


class PenaltyState(NamedTuple):
    """For slots whose request has penalties or a logit bias. Both are [slots + 1, vocabulary], split as logits are."""

    history: jax.Array
    bias: jax.Array


class DeviceBuffers(NamedTuple):
    """What the forward pass writes."""

    kv_cache: list[jax.Array]  # The stage's arrays, as `CacheLayout` describes them.
    states: dict[str, StatePool]  # By the prefix of each recurrent block.
    hidden: jax.Array | None = None  # [largest step, hidden], for the sampler. Only the last stage has it.
    features: jax.Array | None = None  # [largest step, layers * hidden], the same for an EAGLE head.


class StageState(NamedTuple):
    buffers: DeviceBuffers
    slots: SlotState
    penalties: PenaltyState | None = None  # Only the last stage has them.
    draft: DeviceBuffers | None = None  # The drafter's caches, if the last stage has one.


def allocate_state(shapes: StageState, *, gpu: bool) -> StageState:
    def allocate_buffers(buffers: DeviceBuffers) -> DeviceBuffers:
        kv_cache, states = jax.tree.map(_zeros if gpu else _uninitialised, (buffers.kv_cache, buffers.states))
        hidden, features = jax.tree.map(_zeros, (buffers.hidden, buffers.features))
        return DeviceBuffers(kv_cache, states, hidden, features)

    slots, penalties = jax.tree.map(_zeros, (shapes.slots, shapes.penalties))
    draft = allocate_buffers(shapes.draft) if shapes.draft else None
    return StageState(allocate_buffers(shapes.buffers), slots, penalties, draft)


@functools.partial(jax.jit, static_argnums=0)
def _zeros(like: Any) -> Any:
    """It is compiled, so that each device fills its own shard. Otherwise the first makes an extra one to copy from."""
    return jax.lax.with_sharding_constraint(jnp.zeros(like.shape, like.dtype), like.sharding)


@functools.partial(jax.jit, static_argnums=0)
def _uninitialised(like: Any) -> Any:
    """Returns host memory that nothing has written, which costs neither time nor RAM until a page of it is used."""
    shard = jax.ShapeDtypeStruct(like.sharding.shard_shape(like.shape), like.dtype)
    allocate = buffer_callback(lambda context, out: None, shard)
    on_each_device = jax.shard_map(
        allocate, mesh=like.sharding.mesh, in_specs=(), out_specs=like.sharding.spec, check_vma=False
    )
    return on_each_device()
