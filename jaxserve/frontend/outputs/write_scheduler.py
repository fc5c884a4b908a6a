"""Wakes the readers of streams a few at a time, so that a new request never waits behind a write to every stream.

Tokens that arrive while a reader waits to be woken are merged into one chunk.
"""

import asyncio
from collections import OrderedDict

_BATCH_SIZE = 24  # Writes that are made together share their system calls, and the wake-ups of other threads.
_KEEP_ALIVE_SHARE = _BATCH_SIZE // 4  # Keep-alives get only this much of a batch while tokens wait.


class WriteScheduler:
    """Sets the readers' events in batches, in the order in which they were queued."""

    def __init__(self, pause_per_write: float = 0) -> None:
        """After each batch, the scheduler pauses for `pause_per_write` iterations of the event loop for each write."""
        self._pause_per_write = pause_per_write
        self._pause_left = 0.0
        # These two are ordered sets.
        self._urgent: OrderedDict[asyncio.Event, None] = OrderedDict()
        self._keep_alives: OrderedDict[asyncio.Event, None] = OrderedDict()

    def wake(self, event: asyncio.Event, *, urgent: bool = True) -> None:
        """Queues an event to be set. Keep-alives are not urgent, since a long queue of requests has many of them."""
        if not (self._urgent or self._keep_alives):
            asyncio.get_running_loop().call_soon(self._run_once)
        queue = self._urgent if urgent else self._keep_alives
        queue[event] = None

    def _run_once(self) -> None:
        """Runs in each iteration of the event loop while any event is queued."""
        self._pause_left -= 1
        if self._pause_left <= 0:
            keep_alive_room = max(_KEEP_ALIVE_SHARE, _BATCH_SIZE - len(self._urgent))
            num_keep_alives = min(len(self._keep_alives), keep_alive_room)
            num_urgent = min(len(self._urgent), _BATCH_SIZE - num_keep_alives)
            for _ in range(num_urgent):
                event, _ = self._urgent.popitem(last=False)
                event.set()
            for _ in range(num_keep_alives):
                event, _ = self._keep_alives.popitem(last=False)
                event.set()
            self._pause_left = (num_urgent + num_keep_alives) * self._pause_per_write
        if self._urgent or self._keep_alives:
            asyncio.get_running_loop().call_soon(self._run_once)
