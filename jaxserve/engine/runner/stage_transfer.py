"""Carries hidden states from a pipeline stage to the next one on other hosts, with one of XLA's collectives.

JAX's own copy between hosts cannot be compiled for absent GPUs. On a CPU it needs a server of its own, and often hung.
"""

import jax
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.stages import Lowered

from jaxserve.engine.runner.programs.stage import Programs
from jaxserve_sharding.rules import TENSOR

_SIDE = "side"  # Along this mesh axis, the sender's devices are at 0 and the receiver's at 1.


def lower_stage_transfer(source: Programs, target: Programs, num_tokens: int) -> Lowered:
    """Both sides run this program. Its one array is the hidden states of the two sides, end to end."""
    devices = np.stack([source.runtime.mesh.devices, target.runtime.mesh.devices])
    mesh = Mesh(devices, (_SIDE, TENSOR), axis_types=(AxisType.Auto, AxisType.Auto))
    one_side = source.passed_on(num_tokens)
    spec = PartitionSpec(_SIDE, one_side.sharding.spec[1])
    shape = 2 * num_tokens, one_side.shape[1]
    both_sides = jax.ShapeDtypeStruct(shape, one_side.dtype, sharding=NamedSharding(mesh, spec))
    transfer = jax.shard_map(lambda x: lax.ppermute(x, _SIDE, [(0, 1)]), mesh=mesh, in_specs=spec, out_specs=spec)
    return jax.jit(transfer).lower(both_sides)


class StageTransfer:
    """One host's end of a transfer, which either sends or receives."""

    def __init__(self, source: Programs, target: Programs) -> None:
        self._executables = {}
        self._received_shapes = {}
        self._blanks = {}  # The receiver's input to the collective.
        for size in source.limits.token_buckets:
            self._executables[size] = lower_stage_transfer(source, target, size).compile()
            received = target.received(size)
            self._received_shapes[size] = received
            blank = np.zeros(received.sharding.shard_shape(received.shape), received.dtype)
            self._blanks[size] = [jax.device_put(blank, device) for device in target.runtime.mesh.local_devices]

    def send(self, hidden: jax.Array) -> None:
        self._run(len(hidden), _local_shards(hidden))

    def receive(self, size: int) -> jax.Array:
        both_sides = self._run(size, self._blanks[size])
        received = self._received_shapes[size]
        return jax.make_array_from_single_device_arrays(received.shape, received.sharding, _local_shards(both_sides))

    def _run(self, size: int, shards: list[jax.Array]) -> jax.Array:
        executable = self._executables[size]
        shape = 2 * size, self._received_shapes[size].shape[1]
        [sharding], _ = executable.input_shardings
        return executable(jax.make_array_from_single_device_arrays(shape, sharding, shards))


def _local_shards(array: jax.Array) -> list[jax.Array]:
    return [shard.data for shard in array.addressable_shards]
