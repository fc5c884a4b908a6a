"""Limits how many requests are open at once, for --max-num-queued-reqs."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jaxserve.frontend.outputs.request_stream import RequestStream
from jaxserve_client.errors import OverloadedError

log = logging.getLogger("jaxserve")


@dataclass(eq=False)
class OpenRequest:
    """A request that is being tokenized, is in the engine, or has not been read to its end."""

    num_choices: int
    request_id: str | None = None
    disconnect: Callable[[], object] | None = None  # Ends the client's call. Only a streaming request has it.
    stream: RequestStream | None = None  # None while the prompts are tokenized.
    aborted: bool = False


class Admission:
    """Admits or refuses requests by their number of choices.

    One request cannot fill the queue, because the largest does not count in full against smaller ones. Even so, fewer
    than twice the limit of choices are ever open.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.open_requests: dict[OpenRequest, None] = {}  # An ordered set, oldest first.
        self._num_open_choices = 0
        self._size_counts: Counter[int] = Counter()  # How many open requests have each number of choices.
        self._stalled: list[OpenRequest] = []  # As of the last tick, oldest last.

    @contextlib.contextmanager
    def admit(self, request: OpenRequest) -> Iterator[None]:
        """Keeps the request open within the context, or raises OverloadedError.

        A client that has stopped reading a finished reply is disconnected when another request needs the room.
        """
        while self._stalled and self._num_open_choices + request.num_choices > self._limit:
            self._evict_if_stalled(self._stalled.pop())
        if not self._has_room(request.num_choices):
            raise OverloadedError(
                f"{self._num_open_choices} requests are open, and --max-num-queued-reqs is {self._limit}"
            )
        self.open_requests[request] = None
        self._size_counts[request.num_choices] += 1
        self._num_open_choices += request.num_choices
        try:
            yield
        finally:
            self._release(request)

    def tick(self) -> None:
        """Ticks each streaming request, and notes those whose clients have stopped reading."""
        self._stalled = []
        for request in self.open_requests:
            if request.disconnect and request.stream:
                request.stream.tick()
                if request.stream.stalled:
                    self._stalled.append(request)
        self._stalled.reverse()

    def _has_room(self, num_choices: int) -> bool:
        """Says whether a new request fits.

        Of the new request and the largest open one, the larger counts only for as many choices as the smaller. So past
        the limit, a request of many choices leaves as much room as it takes.
        """
        total = self._num_open_choices + num_choices
        if total <= self._limit:
            return True
        largest = max(self._size_counts, default=num_choices)
        return total - abs(largest - num_choices) <= self._limit

    def _evict_if_stalled(self, request: OpenRequest) -> None:
        stream = request.stream
        if request in self.open_requests and request.disconnect and stream and stream.stalled:
            log.warning("request %s is cut off: its client has stopped reading, and the queue is full", stream.id)
            self._release(request)
            request.disconnect()

    def _release(self, request: OpenRequest) -> None:
        if request not in self.open_requests:  # It was evicted.
            return
        del self.open_requests[request]
        self._num_open_choices -= request.num_choices
        self._size_counts[request.num_choices] -= 1
        if not self._size_counts[request.num_choices]:
            del self._size_counts[request.num_choices]
