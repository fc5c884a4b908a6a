"""Keeps the arrays of `update_weights` in shared memory, so that every engine loads them, also after a crash."""

import mmap
import os
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxserve.checkpoint.updates import UpdatableTensor
from jaxserve.ipc.messages import SharedTensor, UpdatedWeights
from jaxserve_sharding.padding import ceil_div

_NUMBERS_PER_WRITE = 2**20  # A converted piece of this size stays in the CPU's cache until it is written.


class SharedWeights:
    """A sparse file in memory that has no name, so Linux frees it with the last process that has it open.

    Each tensor has two places. An update is written to the spare ones, so that until it is committed, nothing has
    changed. An engine that is starting may read a place that has been freed since, but it gets the update that freed
    it before it gets any request.
    """

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("jaxserve-weights")
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self.current = UpdatedWeights()
        self._places: dict[str, tuple[int, int]] = {}  # The two offsets of each tensor.
        self._size = 0

    def write(self, name: str, array: Any, like: UpdatableTensor) -> SharedTensor:
        """Writes a NumPy or JAX array to the tensor's spare place. Only one thread may write or free at a time."""
        tensor = self._spare(name, like)
        numbers = np.asarray(array).reshape(-1)
        offset = tensor.offset
        for start in range(0, len(numbers), _NUMBERS_PER_WRITE):
            piece = np.ascontiguousarray(numbers[start : start + _NUMBERS_PER_WRITE], like.dtype)
            data = piece.view(np.uint8).data
            while data:
                num_written = os.pwrite(self.descriptor, data, offset)
                data = data[num_written:]
                offset += num_written
        return tensor

    def commit(self, written: Mapping[str, SharedTensor]) -> None:
        self.current = UpdatedWeights(self.current.version + 1, self.current.tensors | dict(written))

    def free_spares(self, names: Iterable[str]) -> None:
        """Gives back the memory of what an update has replaced, or of an update that was not committed."""
        for name in filter(self._places.__contains__, names):
            first, second = self._places[name]
            in_use = self.current.tensors.get(name)
            for offset in (first, second):
                if in_use is None or offset != in_use.offset:
                    with mmap.mmap(self.descriptor, second - first, offset=offset) as mapped:
                        mapped.madvise(mmap.MADV_REMOVE)

    def _spare(self, name: str, like: UpdatableTensor) -> SharedTensor:
        if name not in self._places:
            num_bytes = int(np.prod(like.shape)) * np.dtype(like.dtype).itemsize
            num_bytes = ceil_div(num_bytes, mmap.PAGESIZE) * mmap.PAGESIZE
            self._places[name] = (self._size, self._size + num_bytes)
            self._size += 2 * num_bytes
            os.ftruncate(self.descriptor, self._size)
        first, second = self._places[name]
        in_use = self.current.tensors.get(name)
        offset = second if in_use and in_use.offset == first else first
        return SharedTensor(self.current.version + 1, offset, like.dtype, like.shape)
