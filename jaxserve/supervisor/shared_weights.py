"""Keeps the arrays of `update_weights` in shared memory, so that every engine loads them, also after a crash."""

import math
import mmap
import os
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxserve.checkpoint.updates import UpdatableTensor
from jaxserve.ipc.messages import SharedTensor, UpdatedWeights
from jaxserve_client.errors import InvalidRequestError
from jaxserve_sharding.padding import ceil_div

_MAX_THREADS = 8  # Each holds a host copy of one array from a GPU.


class SharedWeights:
    """A sparse file in memory that has no name, so Linux frees it with the last process that has it open.

    Each tensor has two places. An update is written to the spare ones, so that until it is committed, nothing has
    changed. Both stay allocated, since new memory is several times as slow to write. An engine that is starting may
    read a place that has been written again since, but it gets that update before it gets any request.
    """

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("jaxserve-weights")
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self.current = UpdatedWeights()
        self._places: dict[str, tuple[int, int]] = {}  # The two offsets of each tensor.
        self._size = 0

    def write(self, arrays: Mapping[str, Any], tensors: Mapping[str, UpdatableTensor]) -> dict[str, SharedTensor]:
        """Writes NumPy or JAX arrays to their spare places, on several threads. Calls must not overlap."""
        written = {name: self._spare(name, tensors[name]) for name in arrays}
        largest_first = sorted(arrays, key=lambda name: written[name].num_bytes, reverse=True)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as threads:
            jobs = [threads.submit(self._write_one, name, arrays[name], written[name]) for name in largest_first]
        for job in jobs:
            job.result()
        return written

    def commit(self, written: Mapping[str, SharedTensor]) -> None:
        self.current = UpdatedWeights(self.current.version + 1, self.current.tensors | dict(written))

    def _write_one(self, name: str, array: Any, tensor: SharedTensor) -> None:
        try:
            on_host = np.asarray(array)
        except RuntimeError as error:  # JAX raises this for an array that was donated, or lies on other hosts.
            raise InvalidRequestError(f"{name} cannot be read: {error}", "weights") from None
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        mapped = mmap.mmap(self.descriptor, tensor.num_bytes, flags, offset=tensor.offset)
        np.frombuffer(mapped, tensor.dtype).reshape(tensor.shape)[...] = on_host

    def _spare(self, name: str, like: UpdatableTensor) -> SharedTensor:
        num_bytes = math.prod(like.shape) * np.dtype(like.dtype).itemsize
        if name not in self._places:
            place_bytes = ceil_div(num_bytes, mmap.PAGESIZE) * mmap.PAGESIZE
            self._places[name] = (self._size, self._size + place_bytes)
            self._size += 2 * place_bytes
            os.ftruncate(self.descriptor, self._size)
        first, second = self._places[name]
        in_use = self.current.tensors.get(name)
        offset = second if in_use and in_use.offset == first else first
        return SharedTensor(self.current.version + 1, offset, num_bytes, like.dtype, like.shape)
