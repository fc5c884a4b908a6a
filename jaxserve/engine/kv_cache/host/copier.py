"""Copies one host's shards between its devices and its host cache. The waiting is done on threads, beside the steps."""

import contextlib
import os
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxserve.engine.kv_cache.host.commands import CopyCommands, Kind, Read, ReadDone, Store
from jaxserve.engine.kv_cache.host.table import BlockTable, WrittenBlock
from jaxserve.planning.limits import Limits

# A failing GPU may write nonsense before it dies. So its copies count only once it has finished this many more steps,
# or has been idle for a while.
GPU_STEPS_TO_TRUST = 3
POLL_SECONDS = 0.001
_MAX_THREADS = 8  # In each direction.

Rows = list[np.ndarray]  # For each shard, [entries, bytes] of uint8. An entry is its row of each, end to end.


class CopyDevice(Protocol):
    """The devices of one host. Their work runs in the order of the calls, among the steps."""

    def entry_bytes(self, kind: Kind) -> int: ...

    def gather(self, kind: Kind, indices: list[int]) -> Callable[[], Rows]:
        """Launches a copy out of the pool. Returns a function that waits until it has reached the host."""

    def empty_rows(self, kind: Kind) -> Rows:
        """Returns room for as many entries as one copy may have."""

    def upload(self, kind: Kind, rows: Rows) -> Any:
        """Waits until the rows are on the devices. Any thread may call this."""

    def scatter(self, kind: Kind, uploaded: Any, indices: list[int]) -> None:
        """Launches a copy of the first rows into the pool."""


class _Storing(NamedTuple):
    kind: Kind
    trusted_after: int  # A number of finished steps.
    job: Future[list[WrittenBlock]]


class _Uploaded(NamedTuple):
    kind: Kind
    num_whole: int
    arrays: Any


class Copier:
    def __init__(self, table: BlockTable, device: CopyDevice, limits: Limits) -> None:
        self._table = table
        self._device = device
        self._steps_to_trust = GPU_STEPS_TO_TRUST if limits.gpu else 0
        self.shares_cores_with_steps = not limits.gpu
        self.per_copy = {Kind.PAGE: limits.pages_per_copy, Kind.SNAPSHOT: 1}
        self.max_in_flight = {Kind.PAGE: limits.page_copies_in_flight, Kind.SNAPSHOT: 1}  # In each direction.
        self.entry_bytes = [device.entry_bytes(kind) for kind in Kind]
        num_cores = os.cpu_count() or 1
        self._readers = ThreadPoolExecutor(min(num_cores, _MAX_THREADS), "host-cache-read")
        self._writers = ThreadPoolExecutor(min(max(num_cores // 4, 1), _MAX_THREADS), "host-cache-write")
        self._num_steps = 0
        self._storing: list[_Storing] = []  # Until they are published.
        self._num_unwritten = dict.fromkeys(Kind, 0)  # As of the last `collect`.
        self._reading: dict[int, Future[_Uploaded]] = {}
        self._uploaded: dict[int, _Uploaded] = {}

    @property
    def busy(self) -> bool:
        return bool(self._reading) or any(self._num_unwritten.values())

    def has(self, key: bytes) -> bool:
        return self._table.has(key, self.entry_bytes[key[0]])

    def room_for_stores(self, kind: Kind) -> int:
        return self.max_in_flight[kind] - self._num_unwritten[kind]

    def run(self, commands: CopyCommands) -> None:
        for key in commands.forget:
            self._table.forget(key, self.entry_bytes[key[0]])
        for key in commands.touch:
            self._table.touch(key, self.entry_bytes[key[0]])
        for place in commands.places:
            uploaded = self._uploaded.pop(place.id)
            if place.indices:
                self._device.scatter(uploaded.kind, uploaded.arrays, place.indices)
        for read in commands.reads:
            self._reading[read.id] = self._readers.submit(self._read, read)
        for store in commands.stores:
            self._begin_store(store)

    def finish_step(self) -> None:
        self._num_steps += 1

    def trust_all(self) -> None:
        """Call this when the devices have been idle for a while."""
        self._num_steps += self._steps_to_trust
        self._publish()

    def collect(self) -> list[ReadDone]:
        """Publishes what has been stored, and returns the reads that have ended. It raises a device's error."""
        self._publish()
        done = []
        for read_id, job in list(self._reading.items()):
            if job.done():
                self._uploaded[read_id] = self._reading.pop(read_id).result()
                done.append(ReadDone(read_id, job.result().num_whole))
        return done

    def wait(self, seconds: float) -> None:
        """Waits at most this long for a copy to end. With none under way, it pauses for another host's answer."""
        jobs: list[Future[Any]] = [*self._reading.values(), *(storing.job for storing in self._storing)]
        unfinished = [job for job in jobs if not job.done()]
        if unfinished:
            futures.wait(unfinished, seconds, futures.FIRST_COMPLETED)
        elif not self.busy:
            time.sleep(POLL_SECONDS)

    def _begin_store(self, store: Store) -> None:
        """Every host launches the same programs. One that has fallen behind rank 0 then drops the result."""
        wait_for_rows = self._device.gather(store.kind, store.indices)
        if self.room_for_stores(store.kind) > 0:
            job = self._writers.submit(self._write, store.keys, wait_for_rows)
            self._storing.append(_Storing(store.kind, self._num_steps + self._steps_to_trust, job))
            self._num_unwritten[store.kind] += 1

    def _publish(self) -> None:
        still_storing = []
        self._num_unwritten = dict.fromkeys(Kind, 0)
        for storing in self._storing:
            if not storing.job.done():
                self._num_unwritten[storing.kind] += 1
            elif storing.trusted_after <= self._num_steps:
                for written in storing.job.result():
                    self._table.publish(written)
                continue
            still_storing.append(storing)
        self._storing = still_storing

    # The threads run these two.

    def _write(self, keys: list[bytes], wait_for_rows: Callable[[], Rows]) -> list[WrittenBlock]:
        rows = wait_for_rows()
        written = []
        with contextlib.suppress(OSError):  # Linux has no memory for more.
            for index, key in enumerate(keys):
                written += self._table.write(key, [shard[index].data for shard in rows])
        return written

    def _read(self, read: Read) -> _Uploaded:
        rows = self._device.empty_rows(read.kind)
        num_whole = 0
        for index, key in enumerate(read.keys):
            if not self._table.read(key, [shard[index].data for shard in rows]):
                break
            num_whole += 1
        return _Uploaded(read.kind, num_whole, self._device.upload(read.kind, rows) if num_whole else None)
