"""Launches the host cache's copies on this host's pipeline stages, and carries their flat arrays to and from them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxserve.engine.kv_cache.host.commands import Kind
from jaxserve.engine.kv_cache.host.copier import Rows
from jaxserve.engine.runner.model_runner import ModelRunner
from jaxserve.engine.runner.programs.copies import FIRST_PADDING_INDEX, copy_sizes, gather_name, scatter_name
from jaxserve.engine.runner.staging import StagingBuffers
from jaxserve.planning.limits import Limits, bucket


class CopyRunner:
    """The rows of an entry go by stage, then by pool, and then by device."""

    def __init__(self, runners: list[ModelRunner], limits: Limits) -> None:
        self._sizes = {kind: copy_sizes(kind, limits) for kind in Kind}
        self._staging = StagingBuffers()
        self._flat_shapes: dict[Kind, dict[ModelRunner, list[Any]]] = {kind: {} for kind in Kind}
        self._row_bytes: dict[Kind, list[int]] = {kind: [] for kind in Kind}
        for kind in Kind:
            for runner in runners:
                assert runner.programs.copies
                if shapes := runner.programs.copies.flat_shapes(kind, self._sizes[kind][-1]):
                    self._flat_shapes[kind][runner] = shapes
                for flat in shapes:
                    row_bytes = flat.shape[1] // runner.mesh.size * flat.dtype.itemsize
                    self._row_bytes[kind] += [row_bytes] * len(runner.mesh.local_devices)

    def entry_bytes(self, kind: Kind) -> int:
        return sum(self._row_bytes[kind])

    def gather(self, kind: Kind, indices: list[int]) -> Callable[[], Rows]:
        size = bucket(self._sizes[kind], len(indices))
        shards = []
        for runner in self._flat_shapes[kind]:
            run = runner.executables.copies[gather_name(kind, size)]
            for flat in run(runner.pools(kind), _padded(indices, size)):
                by_device = {shard.device: shard.data for shard in flat.addressable_shards}
                shards += [by_device[device] for device in runner.mesh.local_devices]
        for shard in shards:
            shard.copy_to_host_async()
        return lambda: [np.asarray(shard).view(np.uint8) for shard in shards]

    def empty_rows(self, kind: Kind) -> Rows:
        return [self._staging.take(self._sizes[kind][-1], row_bytes) for row_bytes in self._row_bytes[kind]]

    def upload(self, kind: Kind, rows: Rows) -> list[list[jax.Array]]:
        remaining = iter(rows)
        by_stage: list[list[jax.Array]] = []
        for runner, shapes in self._flat_shapes[kind].items():
            by_stage.append([])
            for flat in shapes:
                shards = [jax.device_put(next(remaining).view(flat.dtype), each) for each in runner.mesh.local_devices]
                by_stage[-1].append(jax.make_array_from_single_device_arrays(flat.shape, flat.sharding, shards))
        jax.block_until_ready(by_stage)  # Otherwise the next step would wait for the transfer.
        return by_stage

    def scatter(self, kind: Kind, uploaded: list[list[jax.Array]], indices: list[int]) -> None:
        size = self._sizes[kind][-1]
        for runner, flat_arrays in zip(self._flat_shapes[kind], uploaded, strict=True):
            run = runner.executables.copies[scatter_name(kind, size)]
            [pools] = run(runner.pools(kind), flat_arrays, _padded(indices, size))
            runner.replace_pools(kind, pools)

    def warm_up(self, num_runs: int) -> None:
        """Runs every program, without changing a pool."""
        for kind in Kind:
            for _ in range(num_runs):
                self.scatter(kind, self.upload(kind, self.empty_rows(kind)), [])
                for size in self._sizes[kind]:
                    wait_for_rows = self.gather(kind, [0] * size)
                    wait_for_rows()


def _padded(indices: list[int], size: int) -> np.ndarray:
    padded = FIRST_PADDING_INDEX + np.arange(size, dtype=np.int32)
    padded[: len(indices)] = indices
    return padded
