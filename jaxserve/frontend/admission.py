"""Bounds the requests that are open at once: being tokenized, in the engine, or not yet read to their end."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jaxserve.frontend.outputs.request_stream import RequestStream
from jaxserve_client.errors import OverloadedError

log = logging.getLogger("jaxserve")


@dataclass(eq=False)
class Ticket:
    places: int  # One for each choice.
    request_id: str | None = None
    hang_up: Callable[[], object] | None = None  # Ends the call, if it is streamed to a client.
    generation: RequestStream | None = None  # None while its prompts are tokenized.
    aborted: bool = False


class Admission:
    """One request cannot fill the queue: the largest does not count in full against smaller ones.

    So fewer than twice the limit of places are ever taken.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.tickets: dict[Ticket, None] = {}
        self._taken = 0
        self._sizes: Counter[int] = Counter()  # For each number of places, how many tickets have it.
        self._stalled: list[Ticket] = []  # As of the last tick, oldest last.

    @contextlib.contextmanager
    def admit(self, ticket: Ticket) -> Iterator[Ticket]:
        """A client that has stopped reading a finished reply keeps its place only until someone else needs it."""
        while self._taken + ticket.places > self._limit and self._stalled:
            self._evict(self._stalled.pop())
        if not self._has_room(ticket.places):
            raise OverloadedError(f"{self._taken} requests are open, and --max-num-queued-reqs is {self._limit}")
        self.tickets[ticket] = None
        self._sizes[ticket.places] += 1
        self._taken += ticket.places
        try:
            yield ticket
        finally:
            self._release(ticket)

    def tick(self) -> None:
        streamed = [(ticket, ticket.generation) for ticket in self.tickets if ticket.hang_up and ticket.generation]
        for _, generation in streamed:
            generation.tick()
        self._stalled = [ticket for ticket, generation in reversed(streamed) if generation.stalled]

    def _has_room(self, places: int) -> bool:
        """The larger of the new request and the largest open one counts only for as many places as the smaller.

        So past the limit, a request of many choices leaves as much room as it takes.
        """
        total = self._taken + places
        if total <= self._limit:
            return True
        largest = max(self._sizes, default=places)
        return total - abs(largest - places) <= self._limit

    def _evict(self, ticket: Ticket) -> None:
        if ticket in self.tickets and ticket.hang_up and ticket.generation and ticket.generation.stalled:
            log.warning(
                "request %s is cut off: its client has stopped reading, and the queue is full", ticket.generation.id
            )
            self._release(ticket)
            ticket.hang_up()

    def _release(self, ticket: Ticket) -> None:
        if ticket in self.tickets:
            del self.tickets[ticket]
            self._taken -= ticket.places
            self._sizes[ticket.places] -= 1
            if not self._sizes[ticket.places]:
                del self._sizes[ticket.places]
