"""The XLA programs that copy pages and snapshots between a stage's pools and one flat array, for the host cache.

Each device handles its own shards, so there is no collective. A flat array is [entries, numbers]: an entry's row holds
its part of each of the pool's arrays, end to end, and so crosses to the host in one piece.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.stages import Lowered

from jaxserve.engine.kv_cache.host.commands import Kind
from jaxserve.engine.runner.programs import lowering
from jaxserve.engine.runner.programs.lowering import ProgramName
from jaxserve.engine.runner.state import DeviceBuffers
from jaxserve.layers.runtime import CACHE_AXES
from jaxserve.planning.limits import Limits
from jaxserve_sharding.mesh import spec

FIRST_PADDING_INDEX = 2**30  # This and those after it lie outside every pool.

Pools = list[list[Any]]  # The arrays of each pool, which have one type. Their first axis is the index of an entry.


def pools_of(kind: Kind, buffers: DeviceBuffers, eagle: DeviceBuffers | None) -> Pools:
    """An EAGLE head's KV is part of a page. A draft model's is not, since it can be computed from the tokens alone."""
    if kind is Kind.SNAPSHOT:
        return [jax.tree.leaves(buffers.states)] if buffers.states else []
    return [buffers.kv_cache, eagle.kv_cache] if eagle else [buffers.kv_cache]


def gather_name(kind: Kind, size: int) -> ProgramName:
    return ProgramName(f"gather_{kind.name.lower()}s", size)


def scatter_name(kind: Kind, size: int) -> ProgramName:
    return ProgramName(f"scatter_{kind.name.lower()}s", size)


class CopyPrograms:
    def __init__(
        self,
        buffers: DeviceBuffers,
        eagle: DeviceBuffers | None,
        mesh: Mesh,
        limits: Limits,
        compiler_options: Mapping[str, Any],
    ) -> None:
        self._mesh = mesh
        self._compiler_options = dict(compiler_options)
        self._pools = {kind: pools_of(kind, buffers, eagle) for kind in Kind}
        self.lowerings: dict[ProgramName, Callable[[], Lowered]] = {}
        for kind, pools in self._pools.items():
            if pools:
                sizes = copy_sizes(kind, limits)
                self.lowerings |= {gather_name(kind, size): partial(self._lower_gather, kind, size) for size in sizes}
                self.lowerings[scatter_name(kind, sizes[-1])] = partial(self._lower_scatter, kind, sizes[-1])

    def flat_shapes(self, kind: Kind, size: int) -> list[Any]:
        """Describes the flat array of each pool."""
        shapes = []
        for arrays in self._pools[kind]:
            width = sum(math.prod(array.shape[1:]) for array in arrays)
            shapes.append(lowering.shaped(self._mesh, (size, width), arrays[0].dtype.name, *CACHE_AXES))
        return shapes

    def _lower_gather(self, kind: Kind, size: int) -> Lowered:
        sharded = spec(*CACHE_AXES)
        gather = jax.shard_map(_gather, mesh=self._mesh, in_specs=(sharded, spec()), out_specs=sharded)
        indices = lowering.shaped(self._mesh, (size,), "int32")
        return jax.jit(gather, compiler_options=self._compiler_options).lower(self._pools[kind], indices)

    def _lower_scatter(self, kind: Kind, size: int) -> Lowered:
        sharded = spec(*CACHE_AXES)
        scatter = jax.shard_map(_scatter, mesh=self._mesh, in_specs=(sharded, sharded, spec()), out_specs=(sharded,))
        arguments = [self._pools[kind], self.flat_shapes(kind, size), np.zeros(size, np.int32)]
        return lowering.lower(scatter, arguments, self._mesh, self._compiler_options, updated=[0])


def copy_sizes(kind: Kind, limits: Limits) -> list[int]:
    """Returns the numbers of entries that a copy is padded to. The small one is for a few decoding requests."""
    if kind is Kind.SNAPSHOT:
        return [1]
    return sorted({min(2, limits.pages_per_copy), limits.pages_per_copy})


def _gather(pools: Pools, indices: jax.Array) -> list[jax.Array]:
    flat_arrays = []
    for arrays in pools:
        rows = [array.at[indices].get(mode="clip").reshape(len(indices), -1) for array in arrays]
        flat_arrays.append(jnp.concatenate(rows, axis=1))
    return flat_arrays


def _scatter(pools: Pools, flat_arrays: list[jax.Array], indices: jax.Array) -> tuple[Pools]:
    updated: Pools = []
    for arrays, flat in zip(pools, flat_arrays, strict=True):
        ends = np.cumsum([math.prod(array.shape[1:]) for array in arrays])
        parts = jnp.split(flat, ends[:-1], axis=1)
        updated.append([])
        for array, part in zip(arrays, parts, strict=True):
            rows = part.reshape(len(indices), *array.shape[1:])
            # If indices could repeat, a GPU would write 16-bit numbers by compare-and-swap.
            updated[-1].append(array.at[indices].set(rows, mode="drop", unique_indices=True))
    return (updated,)
