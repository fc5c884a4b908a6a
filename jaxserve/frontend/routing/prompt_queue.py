"""The one queue of a server: the prompts that no replica has room for yet.

Its order is that of an engine's queue. Within a priority, the request with the fewest choices on replicas comes first,
ties go by arrival, and a request with several prompts arrives anew each time that one of them is placed.
"""

import itertools
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from jaxserve.frontend.live import LivePrompt, LiveRequest


class _Place(NamedTuple):
    """Places sort by their first four fields, since no two have the same serial number."""

    priority: int
    num_placed: int
    arrival: int
    serial: int
    prompts: OrderedDict[LivePrompt, None]  # One request's waiting prompts, as an ordered set.


class PromptQueue:
    def __init__(self) -> None:
        self._counter = itertools.count()
        self._order: list[_Place] = []
        self._places: dict[LiveRequest, _Place] = {}

    def __bool__(self) -> bool:
        return bool(self._order)

    def __iter__(self) -> Iterator[LivePrompt]:
        for place in self._order:
            yield from place.prompts

    def front(self, limit: int) -> list[LivePrompt]:
        """Returns the next prompt of each of the first requests, as far as they differ only in their arrival."""
        first = self._order[0]
        tied = [place for place in self._order[:limit] if place[:2] == first[:2]]
        return [next(iter(place.prompts)) for place in tied]

    def add(self, prompt: LivePrompt) -> None:
        if place := self._places.get(prompt.request):
            place.prompts[prompt] = None
        else:
            self._insert(prompt.request, next(self._counter), OrderedDict({prompt: None}))

    def put_back(self, prompt: LivePrompt) -> None:
        """Gives a prompt that has lost its replica the place that it had before."""
        arrival = prompt.arrival
        prompts: OrderedDict[LivePrompt, None] = OrderedDict()
        if prompt.request in self._places:
            place = self._pop(prompt.request)
            arrival = min(arrival, place.arrival)
            prompts = place.prompts
        prompts[prompt] = None
        prompts.move_to_end(prompt, last=False)
        self._insert(prompt.request, arrival, prompts)

    def remove(self, prompt: LivePrompt) -> None:
        place = self._pop(prompt.request)
        prompt.arrival = place.arrival
        del place.prompts[prompt]
        if place.prompts:
            self._insert(prompt.request, next(self._counter), place.prompts)

    def update(self, request: LiveRequest) -> None:
        """Moves a request whose number of placed choices has changed, if it has prompts here."""
        if request in self._places:
            place = self._pop(request)
            self._insert(request, place.arrival, place.prompts)

    def _insert(self, request: LiveRequest, arrival: int, prompts: OrderedDict[LivePrompt, None]) -> None:
        priority = next(iter(prompts)).params.priority
        place = _Place(priority, request.num_placed, arrival, next(self._counter), prompts)
        self._places[request] = place
        insort(self._order, place)

    def _pop(self, request: LiveRequest) -> _Place:
        place = self._places.pop(request)
        del self._order[bisect_left(self._order, place)]
        return place
