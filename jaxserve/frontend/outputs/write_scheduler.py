"""Wakes the readers of streams a few at a time, so that a new request never waits behind a write to every one of them.

Tokens that come while a reader waits its turn are merged.
"""

import asyncio
from collections import OrderedDict

_AT_ONCE = 24  # Writes that are made together share their system calls, and the wake-ups of other threads.


class WriteScheduler:
    def __init__(self, passes_each: float = 0) -> None:
        """After waking some, it lets the event loop make `passes_each` passes for each of them."""
        self._passes_each, self._rest = passes_each, 0.0
        self._urgent, self._idle = OrderedDict[asyncio.Event, None](), OrderedDict[asyncio.Event, None]()

    def wake(self, event: asyncio.Event, *, urgent: bool = True) -> None:
        """The keep-alives of a long queue are not urgent, and get only one turn in four while others wait."""
        if not (self._urgent or self._idle):
            asyncio.get_running_loop().call_soon(self._pass)
        (self._urgent if urgent else self._idle)[event] = None

    def _pass(self) -> None:
        self._rest -= 1
        if self._rest <= 0:
            idle = min(len(self._idle), max(_AT_ONCE // 4, _AT_ONCE - len(self._urgent)))
            urgent = min(len(self._urgent), _AT_ONCE - idle)
            for line in [self._urgent] * urgent + [self._idle] * idle:
                line.popitem(last=False)[0].set()
            self._rest = (urgent + idle) * self._passes_each
        if self._urgent or self._idle:
            asyncio.get_running_loop().call_soon(self._pass)
