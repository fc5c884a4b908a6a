"""Pads, fuses and places weights on a mesh, one device's shard at a time, so that no weight is ever whole anywhere."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from jaxserve.checkpoint.tensors import Tensors
from jaxserve.models.weights import Part, Weight
from jaxserve_sharding.mesh import sharding


def place(weight: Weight, tensors: Tensors, mesh: Mesh, dtype: str) -> jax.Array:
    shards = [
        # Waiting frees the host's copy before the next is made.
        jax.device_put(_assemble(weight, parts, tensors, dtype), device).block_until_ready()
        for device, parts in zip(mesh.devices.flat, weight.shards, strict=True)
        if device.process_index == jax.process_index()
    ]
    return jax.make_array_from_single_device_arrays(weight.shape, sharding(mesh, *weight.axes), shards)


def _assemble(weight: Weight, parts: Sequence[Part], tensors: Tensors, dtype: str) -> np.ndarray:
    shard, offset = np.zeros(weight.shard_shape, dtype), 0
    before = (slice(None),) * weight.axis
    for name, span in parts:
        if span.stop > span.start:
            into = slice(offset, offset + span.stop - span.start)
            shard[(*before, into)] = tensors.read(name, (*before, slice(span.start, span.stop)))
        offset += span.size
    return shard
