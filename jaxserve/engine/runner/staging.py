"""Keeps the host memory through which entries go from the host cache to the devices, for the next copy."""

import contextlib
import mmap
import weakref
from collections import defaultdict, deque

import numpy as np

_HUGE_PAGE = 2 * 2**20


class StagingBuffers:
    """New memory costs more in page faults than the copy into it. Any thread may call `take`."""

    def __init__(self) -> None:
        self._free: defaultdict[int, deque[mmap.mmap]] = defaultdict(deque)  # By size.

    def take(self, num_rows: int, row_bytes: int) -> np.ndarray:
        """Returns [rows, bytes] of uint8, which comes back by itself once nothing refers to it.

        It starts at a page's edge, so a CPU device takes it without a copy, and refers to it until it has been read.
        """
        free = self._free[num_rows * row_bytes]
        try:
            memory = free.pop()
        except IndexError:
            memory = _allocate(num_rows * row_bytes)
        flat = np.frombuffer(memory, np.uint8, num_rows * row_bytes)  # Every view of it has this array as its base.
        weakref.finalize(flat, free.append, memory)
        return flat.reshape(num_rows, row_bytes)


def _allocate(num_bytes: int) -> mmap.mmap:
    memory = mmap.mmap(-1, (num_bytes // _HUGE_PAGE + 1) * _HUGE_PAGE, mmap.MAP_PRIVATE)
    if num_bytes >= _HUGE_PAGE:
        with contextlib.suppress(OSError):  # This kernel has no huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
