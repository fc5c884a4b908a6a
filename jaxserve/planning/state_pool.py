"""Sizes the pool of recurrent states, which competes with the KV cache for a device's memory.

A state is as large as the KV of a few thousand tokens. Each running request needs one, and the prefix cache needs two
or three for each conversation that it keeps. So an even split suits requests of several thousand tokens.
"""

from typing import NamedTuple

from jaxserve.config.settings import Config
from jaxserve_sharding.padding import ceil_div

SHORT_REQUEST = 2048  # The tokens of a typical chat.
_SHARE = 1 / 2  # Of the memory that the weights and the working memory leave.
_MAX_STATES_PER_SLOT = 16
_SNAPSHOTS_PER_REPLY = 3  # Its latest two, and the one that it is taking.
_ROWS_IN_FLIGHT = 2  # Of one request.


class KvBytes(NamedTuple):
    """What the KV cache asks of the same memory."""

    required: int
    longest_request: int
    short_request: int
    most: int


def states_for_slots(config: Config, num_slots: int) -> int:
    """A quarter of the pool stays free for snapshots and drafts when all slots are taken."""
    return ceil_div(4 * num_slots, 3) if _needs_spare_states(config) else num_slots


def slots_for_states(config: Config, num_states: int) -> int:
    return 3 * num_states // 4 if _needs_spare_states(config) else num_states


def count_states(config: Config, num_slots: int, state_bytes: int, room: int, kv: KvBytes) -> int:
    """Returns the size of the pool, which may be too small for `num_slots` requests, but never for one.

    `room` is for the states and the KV cache together.
    """
    wanted = states_for_slots(config, num_slots)
    if _needs_spare_states(config):  # However few the slots are, a reply has room for its snapshots and its drafts.
        wanted += 2 * (_SNAPSHOTS_PER_REPLY + _ROWS_IN_FLIGHT * config.max_drafts)
    allowed = max(int(_SHARE * room), room - kv.most) // state_bytes
    if config.max_num_seqs:  # It may take more, for as long as that lets more short requests run.
        states_per_slot = states_for_slots(config, num_slots) / num_slots
        allowed = max(allowed, int(room / (state_bytes + kv.short_request / states_per_slot)))
    num_states = min(wanted, allowed)

    if config.enable_prefix_caching:  # Further snapshots get as much as the KV cache, unless that cuts the context.
        for_snapshots = min(int(_SHARE * room), kv.most, room - kv.longest_request - state_bytes)
        num_states = max(num_states, min(for_snapshots // state_bytes, _MAX_STATES_PER_SLOT * num_slots))

    fewest = states_for_slots(config, 1)
    beside_required_kv = (room - kv.required) // state_bytes - 1  # One more stands for no state.
    if beside_required_kv >= fewest:  # Otherwise nothing fits, and the advice should leave the pool its usual size.
        num_states = min(num_states, beside_required_kv)
    return max(num_states, fewest)


def _needs_spare_states(config: Config) -> bool:
    return config.enable_prefix_caching or config.max_drafts > 0
