"""Keeps the groups that wait for a slot in order: the one that holds the fewest first, and ties by arrival."""

import heapq
import itertools
from bisect import bisect_left, insort
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from jaxserve.engine.scheduler.request import Request, RequestGroup
from jaxserve.ipc.messages import EngineRequest


class Lane(NamedTuple):
    """Groups whose next requests are alike. If the first of them has to wait, the scheduler looks at no other."""

    adapter: str
    size: int  # The count of binary digits in the number of tokens to compute.


class Place(NamedTuple):
    """Places sort by their first two fields, since no two have the same arrival."""

    slots_held: int
    arrival: int
    lane: Lane
    group: RequestGroup


class FairQueue:
    """The work of a step depends on the number of lanes, and not on how many requests wait in them."""

    def __init__(self, count_uncached: Callable[[Request], int]) -> None:
        self._count_uncached = count_uncached
        self._arrivals = itertools.count()
        self._groups: dict[int, RequestGroup] = {}
        self._lanes: dict[Lane, list[Place]] = {}
        self._places: dict[RequestGroup, Place] = {}
        self.crowds: dict[RequestGroup, None] = {}  # The groups that hold more than one slot.
        self.partly_running: dict[RequestGroup, None] = {}  # Those that run a prompt, and wait with its next choice.
        self.step = 0

    def group_of(self, order: EngineRequest) -> RequestGroup:
        if order.group in self._groups:
            return self._groups[order.group]
        group = RequestGroup(next(self._arrivals), self.step)
        if order.group is not None:
            self._groups[order.group] = group
        return group

    def in_order(self, closed: Container[Lane]) -> Iterator[Place]:
        """Leaves out the rest of a lane as soon as the caller has closed it."""
        lanes = [itertools.takewhile(lambda place: place.lane not in closed, lane) for lane in self._lanes.values()]
        return heapq.merge(*lanes)

    def add(self, request: Request) -> None:
        group = request.group
        group.waiting[request.order.id] = request
        if len(group.waiting) == 1:
            self.update(group)

    def start(self, request: Request) -> None:
        """A group arrives anew with each prompt, so that long lists take turns.

        It keeps its place for the other choices of the same prompt, which the prefix cache might not keep for long.
        """
        group = request.group
        group.running[request.order.id] = group.waiting.pop(request.order.id)
        request.arrival = group.arrival
        if group.waiting and group.next_request.order.prompt != request.order.prompt:
            group.arrival = next(self._arrivals)
        group.waiting_since = self.step
        self.update(group)

    def put_back(self, request: Request) -> None:
        """A preempted request has the place that it had before it started."""
        group = request.group
        group.waiting[request.order.id] = group.running.pop(request.order.id)
        group.waiting.move_to_end(request.order.id, last=False)
        group.arrival = min(group.arrival, request.arrival)
        self.update(group)

    def remove(self, request: Request) -> None:
        group = request.group
        group.waiting.pop(request.order.id, None)
        group.running.pop(request.order.id, None)
        self.update(group)
        if request.order.group is not None and not group.waiting and not group.running:
            del self._groups[request.order.group]

    def update(self, group: RequestGroup) -> None:
        """Moves the group to its place, by its slots and by what the prefix cache now has of its next request."""
        if len(group.running) > 1:
            self.crowds[group] = None
        else:
            self.crowds.pop(group, None)
        self.partly_running.pop(group, None)
        if old := self._places.pop(group, None):
            places = self._lanes[old.lane]
            del places[bisect_left(places, old)]
            if not places:
                del self._lanes[old.lane]
        if group.waiting:
            request = group.next_request
            lane = Lane(request.order.adapter, self._count_uncached(request).bit_length())
            self._places[group] = Place(len(group.running), group.arrival, lane, group)
            insort(self._lanes.setdefault(lane, []), self._places[group])
            if group.running and group.newest.order.prompt == request.order.prompt:
                self.partly_running[group] = None
