"""Brings prefixes back from the host cache into the prefix cache, for requests that wait to start."""

import itertools
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxserve.engine.kv_cache.host.commands import CopyCommands, Kind, Place, Read, ReadDone, entry_key
from jaxserve.engine.kv_cache.host.copier import Copier
from jaxserve.engine.kv_cache.page_pool import PageKey, PagePool
from jaxserve.engine.kv_cache.request_pages import RequestPages
from jaxserve.ipc.messages import HostCacheStats


class Wanted(NamedTuple):
    """What a request needs of one pool."""

    keys: list[PageKey]  # Those that the prefix cache lacks are loaded.
    num_fresh: int  # For the rest of the request. They are kept from others, who could otherwise evict the prefix.


class _Copy(NamedTuple):
    kind: Kind
    keys: list[PageKey]
    indices: list[int]


@dataclass(eq=False)
class _Load:
    owner: RequestPages
    after_step: int  # Steps up to this one may still use the pages that it has taken.
    held: dict[Kind, list[int]] = field(default_factory=dict)
    unread: deque[_Copy] = field(default_factory=deque)
    num_copies_left: int = 0
    missing: set[bytes] = field(default_factory=set)  # The keys that it has still to place.


@dataclass(eq=False)
class _Reading:
    load: _Load
    copy: _Copy
    answers: list[int] = field(default_factory=list)  # From each host so far: the number of whole entries.


class LoadQueue:
    """A load holds its pages until it ends. It then leaves them in the prefix cache, where its request finds them."""

    def __init__(self, pools: Mapping[Kind, PagePool], copier: Copier, num_hosts: int, stats: HostCacheStats) -> None:
        self._pools = pools
        self._copier = copier
        self._num_hosts = num_hosts
        self._stats = stats
        self._loads: dict[int, _Load] = {}  # By the id of the owner, oldest first.
        self._readings: dict[int, _Reading] = {}
        self._read_ids = itertools.count()

    @property
    def busy(self) -> bool:
        return bool(self._loads or self._readings)

    def is_loading(self, key: bytes) -> bool:
        return any(key in load.missing for load in self._loads.values())

    def begin(self, owner: RequestPages, wanted: Mapping[Kind, Wanted], after_step: int) -> None:
        """The caller has checked that the pools have room."""
        load = _Load(owner, after_step)
        for kind, (keys, num_fresh) in wanted.items():
            pool = self._pools[kind]
            present = [pool.cached[key] for key in keys if key in pool.cached]
            missing = [key for key in keys if key not in pool.cached]
            pool.share(present)
            taken = pool.take(len(missing))
            load.held[kind] = present + taken + pool.take(num_fresh)
            load.missing.update(entry_key(kind, key) for key in missing)
            size = self._copier.per_copy[kind]
            for start in range(0, len(missing), size):
                load.unread.append(_Copy(kind, missing[start : start + size], taken[start : start + size]))
        load.num_copies_left = len(load.unread)
        self._loads[id(owner)] = load
        owner.is_loading = True

    def end(self, owner: RequestPages) -> None:
        """Ends a load, whether or not it is complete. What is still being read for it is dropped when it comes."""
        load = self._loads.pop(id(owner))
        for kind, held in load.held.items():
            self._pools[kind].release(reversed(held))
        load.missing.clear()
        owner.is_loading = False

    def end_all(self) -> None:
        for load in list(self._loads.values()):
            self.end(load.owner)

    def record(self, answer: ReadDone) -> None:
        self._readings[answer.id].answers.append(answer.num_whole)

    def add_commands(self, commands: CopyCommands, num_finished_steps: int) -> None:
        for read_id, reading in list(self._readings.items()):
            if len(reading.answers) == self._num_hosts and reading.load.after_step <= num_finished_steps:
                del self._readings[read_id]
                commands.places.append(Place(read_id, self._place(reading, commands)))
        self._end_complete_loads()

        room = dict(self._copier.max_in_flight)
        for reading in self._readings.values():
            room[reading.copy.kind] -= 1
        for load in self._loads.values():
            while load.unread and room[load.unread[0].kind]:
                copy = load.unread.popleft()
                read = Read(next(self._read_ids), copy.kind, [entry_key(copy.kind, key) for key in copy.keys])
                self._readings[read.id] = _Reading(load, copy)
                room[copy.kind] -= 1
                commands.reads.append(read)

    def _end_complete_loads(self) -> None:
        """On a CPU, loads that began between the same two steps end together, as after a crash.

        Otherwise the first request's steps would take the cores from the others' copies, which slows both.
        """
        unfinished = set()
        if self._copier.shares_cores_with_steps:
            unfinished = {load.after_step for load in self._loads.values() if load.num_copies_left}
        for load in list(self._loads.values()):
            if not load.num_copies_left and load.after_step not in unfinished:
                self.end(load.owner)

    def _place(self, reading: _Reading, commands: CopyCommands) -> list[int]:
        """Puts the entries that every host has read whole in the prefix cache, and returns where they go."""
        load = reading.load
        kind, keys, indices = reading.copy
        if not load.missing:  # It has ended, and its pages may be another's.
            return []
        num_whole = min(reading.answers)
        for key, index in zip(keys[:num_whole], indices, strict=False):
            self._pools[kind].cache(index, key)
            load.missing.remove(entry_key(kind, key))
        self._stats.loaded_bytes += num_whole * self._copier.entry_bytes[kind]

        load.num_copies_left -= 1
        if num_whole < len(keys):
            # Rank 0 stores only what it lacks itself. So it must lose the rest too, or another host might never get it.
            commands.forget += load.missing
            self._stats.failed_loads += 1
            self.end(load.owner)
        return indices[:num_whole]
