"""Sizes the pool of recurrent states, which competes with the KV cache for a device's memory.

A state is as large as the KV of a few thousand tokens. Each running request needs one, and the prefix cache needs two
or three for each conversation that it keeps. So an even split suits requests of several thousand tokens.
"""

from jaxserve.config.settings import Config
from jaxserve_sharding.padding import ceil_div

_DEFAULT_SHARE = 1 / 2  # Of the memory that the weights and the working memory leave.
_LARGEST_SHARE = 3 / 4  # It goes up to this to honour --max-num-seqs.
_MAX_STATES_PER_SLOT = 16
_SNAPSHOTS_PER_REPLY = 3  # Its latest two, and the one that it is taking.


def states_for_slots(config: Config, num_slots: int) -> int:
    """A quarter of the pool stays free for snapshots and drafts when all slots are taken."""
    return ceil_div(4 * num_slots, 3) if _needs_spare_states(config) else num_slots


def slots_for_states(config: Config, num_states: int) -> int:
    return 3 * num_states // 4 if _needs_spare_states(config) else num_states


def count_states(config: Config, num_slots: int, state_bytes: int, room: int, kv_needed: int, kv_cap: int) -> int:
    """Returns the size of the pool, which may be too small for `num_slots` requests, but never for one.

    `room` is for the states and the KV cache together. The KV cache has to get `kv_needed`, and takes `kv_cap` at most.
    """
    share = _LARGEST_SHARE if config.max_num_seqs else _DEFAULT_SHARE
    wanted = states_for_slots(config, num_slots)
    if _needs_spare_states(config):  # However few the slots are, a reply has room for its snapshots and its drafts.
        wanted += 2 * (_SNAPSHOTS_PER_REPLY + config.max_drafts)
    num_states = min(wanted, int(share * room) // state_bytes)
    if config.enable_prefix_caching:
        like_the_kv_cache = min(int(_DEFAULT_SHARE * room), kv_cap) // state_bytes
        num_states = max(num_states, min(like_the_kv_cache, _MAX_STATES_PER_SLOT * num_slots))
    most = (room - kv_needed) // state_bytes - 1  # One more stands for no state.
    return max(min(num_states, most), states_for_slots(config, 1))


def _needs_spare_states(config: Config) -> bool:
    return config.enable_prefix_caching or config.max_drafts > 0
