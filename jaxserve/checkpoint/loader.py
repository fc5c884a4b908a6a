"""Pads, fuses and places weights on a mesh, one device's shard at a time, so that no weight is ever whole anywhere."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from jaxserve.checkpoint.tensors import Tensors
from jaxserve.models.weights import Part, Weight
from jaxserve_sharding.mesh import sharding

_NUMBERS_A_READ = 2**22  # A read is held twice for a moment, mapped and copied.


def place(weight: Weight, tensors: Tensors, mesh: Mesh, dtype: str) -> jax.Array:
    shards = [
        # Waiting frees the host's copy before the next is made.
        jax.device_put(_assemble(weight, parts, tensors, dtype), device).block_until_ready()
        for device, parts in zip(mesh.devices.flat, weight.shards, strict=True)
        if device.process_index == jax.process_index()
    ]
    return jax.make_array_from_single_device_arrays(weight.shape, sharding(mesh, *weight.axes), shards)


def _assemble(weight: Weight, parts: Sequence[Part], tensors: Tensors, dtype: str) -> np.ndarray:
    shard, offset = _aligned_zeros(weight.shard_shape, dtype), 0
    step = max(_NUMBERS_A_READ // math.prod(weight.shape[1:]), 1)
    for name, span in parts:
        count = span.stop - span.start
        if weight.axis == 0:
            into, first, columns = shard[offset : offset + count], span.start, []
        else:
            into, first, columns = shard[:, offset : offset + count], 0, [slice(span.start, span.stop)]
        for row in range(0, len(into) if count else 0, step):
            rows = into[row : row + step]
            rows[:] = tensors.read(name, (slice(first + row, first + row + len(rows)), *columns))
        offset += span.size
    return shard


def _aligned_zeros(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """A CPU device adopts a buffer that starts on a multiple of 64, and copies any other."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
