"""The sizes that decide how the Pallas attention kernels divide a step. Planning reads them too, without JAX."""

from typing import Protocol

# A step of up to this many tokens has no prefill kernel. The decode kernel takes all of its rows.
DECODE_ONLY_TOKENS = 32

# A block of keys has at most this many numbers, so that two stages of keys and of values fit in shared memory.
MAX_BLOCK_NUMBERS = 128 * 128
# Where a thread block has only 99 KiB, all stages of keys together have at most this many. With values it is 64 KiB.
MAX_NUMBERS_IN_SMALL_SHARED_MEMORY = 128 * 128


def largest_mma_tile(dim: int) -> int:
    """Returns the most queries whose sums fit in the registers of the mma kernel, for heads of this size."""
    return 64 if dim <= 128 else 32


class AttentionTuning(Protocol):
    """The sizes that the Pallas kernels use on one kind of GPU.

    A block is a run of context tokens that a kernel handles at once. Stages are how many blocks are loaded ahead.
    """

    @property
    def decode_block(self) -> int: ...
    @property
    def decode_stages(self) -> int: ...
    @property
    def decode_items_per_core(self) -> int: ...
    @property
    def prefill_block(self) -> int: ...
    @property
    def prefill_stages(self) -> int: ...
    @property
    def prefill_items_per_core(self) -> int: ...
