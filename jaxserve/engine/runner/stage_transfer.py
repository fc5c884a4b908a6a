"""Carries hidden states from a stage to the next one on other hosts, with a collective of XLA's.

JAX's own copy between hosts needs a server of its own on a CPU, where it often hung, and cannot be compiled for absent
GPUs.
"""

import jax
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.stages import Lowered

from jaxserve.engine.runner.programs import Programs
from jaxserve_sharding.rules import TENSOR

_SIDE = "side"  # The sender's devices are at 0 along it, and the receiver's at 1.


def lower_stage_transfer(source: Programs, target: Programs, tokens: int) -> Lowered:
    """Both sides run it. Its one array is the two sides' hidden states, end to end."""
    devices = np.stack([source.runtime.mesh.devices, target.runtime.mesh.devices])
    mesh, one = Mesh(devices, (_SIDE, TENSOR), axis_types=(AxisType.Auto,) * 2), source.carried(tokens, across=True)
    spec = PartitionSpec(_SIDE, one.sharding.spec[1])
    cross = jax.shard_map(lambda x: lax.ppermute(x, _SIDE, [(0, 1)]), mesh=mesh, in_specs=spec, out_specs=spec)
    both = jax.ShapeDtypeStruct((2 * tokens, one.shape[1]), one.dtype, sharding=NamedSharding(mesh, spec))
    return jax.jit(cross).lower(both)


class StageTransfer:
    """One host's end, which either sends or receives."""

    def __init__(self, source: Programs, target: Programs) -> None:
        sizes = source.limits.token_buckets
        self._programs = {size: lower_stage_transfer(source, target, size).compile() for size in sizes}
        self._arrivals = {size: target.carried(size, across=True) for size in sizes}
        self._blanks = {  # What the receiver puts in.
            size: [
                jax.device_put(np.zeros(like.sharding.shard_shape(like.shape), like.dtype), device)
                for device in target.runtime.mesh.local_devices
            ]
            for size, like in self._arrivals.items()
        }

    def send(self, hidden: jax.Array) -> None:
        self._cross(len(hidden), _shards(hidden))

    def receive(self, size: int) -> jax.Array:
        like, shards = self._arrivals[size], _shards(self._cross(size, self._blanks[size]))
        return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)

    def _cross(self, size: int, shards: list[jax.Array]) -> jax.Array:
        program, shape = self._programs[size], (2 * size, self._arrivals[size].shape[1])
        return program(jax.make_array_from_single_device_arrays(shape, program.input_shardings[0][0], shards))


def _shards(array: jax.Array) -> list[jax.Array]:
    return [shard.data for shard in array.addressable_shards]
