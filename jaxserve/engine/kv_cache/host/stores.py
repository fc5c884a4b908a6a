"""Decides what is copied to the host cache, and when: whatever enters the prefix cache, once its step was finite."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable

from jaxserve.engine.kv_cache.host.commands import CopyCommands, Kind, Store, entry_key
from jaxserve.engine.kv_cache.host.copier import Copier
from jaxserve.engine.kv_cache.page_pool import PageKey, PagePool
from jaxserve.ipc.messages import HostCacheStats

_STEPS_TO_FILL_A_COPY = 4  # A copy that is not full waits this long for more.
_MAX_LOOKUPS = 256  # In one pass of the engine's loop.
_STEPS_BETWEEN_TOUCHES = 64  # A prefix that many requests share is looked up this seldom.


class StoreQueue:
    """The entries of one pool that wait to be stored. It holds none of them, so one that is evicted first is lost.

    An entry is in the prefix cache before it is computed. So whoever caches one must `offer` or `withdraw` its key, in
    case that key still waits here for an earlier entry.
    """

    def __init__(self, kind: Kind, pool: PagePool, copier: Copier, stats: HostCacheStats) -> None:
        self._kind = kind
        self._pool = pool
        self._copier = copier
        self._per_copy = copier.per_copy[kind]
        self._stats = stats
        self._num_finished = 0
        self._offered: list[PageKey] = []  # Since the last `add_commands`.
        self._backlog: OrderedDict[PageKey, int] = OrderedDict()  # With the step by which each is computed, in order.
        self._touched: set[int] = set()

    @property
    def busy(self) -> bool:
        return bool(self._offered or self._backlog)

    def offer(self, key: PageKey) -> None:
        self._offered.append(key)

    def withdraw(self, key: PageKey) -> None:
        self._backlog.pop(key, None)

    def offer_hits(self, indices: Iterable[int]) -> None:
        """Otherwise the host cache would lose the very entries that are used so often that they stay on the device."""
        untouched = [index for index in indices if index not in self._touched]
        self._touched.update(untouched)
        self._offered += self._pool.keys_of(untouched)

    def finish_step(self, number: int, *, finite: bool) -> None:
        self._num_finished = number
        if not finite:  # The steps after it may have read what it wrote.
            for key in self._offered:
                self.withdraw(key)
            self._offered.clear()
            self._backlog = OrderedDict((key, step) for key, step in self._backlog.items() if step < number)
        if number % _STEPS_BETWEEN_TOUCHES == 0:
            self._touched.clear()

    def add_commands(self, commands: CopyCommands, num_launched: int) -> None:
        for key in self._offered:
            self._backlog[key] = num_launched
            self._backlog.move_to_end(key)
        self._offered.clear()
        while len(self._backlog) > self._pool.size:
            self._backlog.popitem(last=False)
            self._stats.dropped += 1

        lookups_left = _MAX_LOOKUPS
        for _ in range(self._copier.room_for_stores(self._kind)):
            if not self._is_copy_due(is_idle=num_launched == self._num_finished):
                return
            store = Store(self._kind, [], [])
            while lookups_left and len(store.keys) < self._per_copy and self._is_computed(0):
                lookups_left -= 1
                self._take_oldest(store, commands)
            if not store.keys:
                return
            commands.stores.append(store)
            self._stats.stored_bytes += len(store.keys) * self._copier.entry_bytes[self._kind]

    def _is_copy_due(self, *, is_idle: bool) -> bool:
        if self._is_computed(self._per_copy - 1):
            return True
        return self._is_computed(0, steps_ago=0 if is_idle else _STEPS_TO_FILL_A_COPY)

    def _is_computed(self, position: int, steps_ago: int = 0) -> bool:
        """Returns whether the backlog has an entry at this position, whose step has finished."""
        step = next(itertools.islice(self._backlog.values(), position, None), None)
        return step is not None and step + steps_ago <= self._num_finished

    def _take_oldest(self, store: Store, commands: CopyCommands) -> None:
        key, _ = self._backlog.popitem(last=False)
        host_key = entry_key(self._kind, key)
        if self._copier.has(host_key):
            commands.touch.append(host_key)
        elif key in self._pool.cached:
            store.keys.append(host_key)
            store.indices.append(self._pool.cached[key])
        else:
            self._stats.dropped += 1
