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
    last_token: jax.Array  # [slots + 1]
    options: jax.Array  # [slots + 1, words]


class PenaltyState(NamedTuple):
    """For slots whose request has penalties or a logit bias. Both are [slots + 1, vocabulary], split as logits are."""

    history: jax.Array
    bias: jax.Array


class DeviceBuffers(NamedTuple):
    """What the forward pass writes."""

    kv_cache: list[jax.Array]  # The stage's arrays, as `CacheLayout` describes them.
    states: dict[str, StatePool]  # By the prefix of each recurrent block.
    hidden: jax.Array | None  # [largest step, hidden], for the sampler. Only the last stage has it.


class StageState(NamedTuple):
    buffers: DeviceBuffers
    slots: SlotState
    penalties: PenaltyState | None  # Only the last stage has them.


def allocate_state(shapes: StageState, *, gpu: bool) -> StageState:
    allocate_cache = _zeros if gpu else _uninitialised
    kv_cache, states = jax.tree.map(allocate_cache, (shapes.buffers.kv_cache, shapes.buffers.states))
    hidden, slots, penalties = jax.tree.map(_zeros, (shapes.buffers.hidden, shapes.slots, shapes.penalties))
    return StageState(DeviceBuffers(kv_cache, states, hidden), slots, penalties)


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
