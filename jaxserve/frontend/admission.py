"""Limits how many requests are open at once, for --max-num-queued-reqs."""

import asyncio
import contextlib
import heapq
import itertools
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass

from jaxserve.frontend.outputs.request_stream import RequestStream
from jaxserve_client.errors import OverloadedError, UnavailableError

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
    """Admits requests by their number of choices. A server refuses the others, and an embedded model has them wait.

    One request cannot fill the queue, because the largest does not count in full against smaller ones. Even so, fewer
    than twice the limit of choices are ever open.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.open_requests: dict[OpenRequest, None] = {}  # An ordered set, oldest first.
        self._num_open_choices = 0
        self._size_counts: Counter[int] = Counter()  # How many open requests have each number of choices.
        self._stalled: list[OpenRequest] = []  # As of the last tick, oldest last.
        self.waiting_requests: dict[OpenRequest, asyncio.Future[None]] = {}  # Each future is done once it may go on.
        self._waiting_order: list[tuple[int, int, OpenRequest]] = []  # A heap, by priority and then by arrival.
        self._arrivals = itertools.count()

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
        self._open(request)
        try:
            yield
        finally:
            self._release(request)

    @contextlib.asynccontextmanager
    async def admit_in_turn(self, request: OpenRequest, priority: int) -> AsyncIterator[None]:
        """Works like `admit`, but waits for room. The lowest priority goes first, and ties go by arrival."""
        turn = asyncio.get_running_loop().create_future()
        self.waiting_requests[request] = turn
        heapq.heappush(self._waiting_order, (priority, next(self._arrivals), request))
        try:
            self._admit_waiting()
            await turn
            yield
        finally:
            self.waiting_requests.pop(request, None)
            self._release(request)
            self._admit_waiting()

    def admit_now(self, request: OpenRequest) -> None:
        """Ends a request's wait, whether or not there is room."""
        turn = self.waiting_requests.pop(request)
        if not turn.cancelled():
            self._open(request)
            turn.set_result(None)

    def fail_waiting(self, reason: str) -> None:
        for turn in self.waiting_requests.values():
            if not turn.cancelled():
                turn.set_exception(UnavailableError(reason))
        self.waiting_requests.clear()

    def tick(self) -> None:
        """Ticks each streaming request, and notes those whose clients have stopped reading."""
        self._stalled = []
        for request in self.open_requests:
            if request.disconnect and request.stream:
                request.stream.tick()
                if request.stream.stalled:
                    self._stalled.append(request)
        self._stalled.reverse()
        if self.waiting_requests:
            self._release_finished()

    def _release_finished(self) -> None:
        """Frees the room of replies that are complete but unread. Their reader may itself be waiting for room."""
        for request in list(self.open_requests):
            stream = request.stream
            if stream and (stream.error or all(choice.finish_reason for choice in stream.choices)):
                self._release(request)
        self._admit_waiting()

    def _admit_waiting(self) -> None:
        while self._waiting_order:
            _, _, request = self._waiting_order[0]
            if request in self.waiting_requests:  # A request that has stopped waiting stays in the heap until now.
                if not self._has_room(request.num_choices):
                    return
                self.admit_now(request)
            heapq.heappop(self._waiting_order)

    def _open(self, request: OpenRequest) -> None:
        self.open_requests[request] = None
        self._size_counts[request.num_choices] += 1
        self._num_open_choices += request.num_choices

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
        if request not in self.open_requests:  # It was released early, or never admitted.
            return
        del self.open_requests[request]
        self._num_open_choices -= request.num_choices
        self._size_counts[request.num_choices] -= 1
        if not self._size_counts[request.num_choices]:
            del self._size_counts[request.num_choices]
