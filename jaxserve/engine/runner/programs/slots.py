"""The small programs that put a new request, or a LoRA adapter, into its slot on the devices."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve.engine.runner import packing
from jaxserve.engine.runner.state import PenaltyState, SlotState
from jaxserve.planning.limits import Limits


def add_requests(limits: Limits, slots: SlotState, packed: jax.Array) -> tuple[SlotState]:
    slot, options, page_tables = packing.unpack_new_requests(packed, limits)
    lines = slots.table_lines(jnp.arange(limits.cache.num_groups), slot[:, None])
    page_table = slots.page_table.at[lines].set(page_tables)
    return (slots._replace(page_table=page_table, options=slots.options.at[slot].set(options)),)


def set_penalties(penalties: PenaltyState, slot: jax.Array, lines: tuple[jax.Array, jax.Array]) -> tuple[PenaltyState]:
    history_line, bias_line = lines
    history = penalties.history.at[slot].set(history_line)
    bias = penalties.bias.at[slot].set(bias_line)
    return (PenaltyState(history, bias),)


def load_lora(
    slot_axes: list[int], stacks: list[jax.Array], slot: jax.Array, factors: list[jax.Array]
) -> tuple[list[jax.Array]]:
    updated = []
    for stack, factor, axis in zip(stacks, factors, slot_axes, strict=True):
        start = (slot - 1) * factor.shape[axis]
        updated.append(lax.dynamic_update_slice_in_dim(stack, factor, start, axis))
    return (updated,)
