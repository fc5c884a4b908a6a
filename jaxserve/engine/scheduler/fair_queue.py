"""The waiting queue. It keeps groups in order: the one that holds the fewest slots first, and ties by arrival."""

import heapq
import itertools
from bisect import bisect_left, insort
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from jaxserve.engine.scheduler.request import RequestGroup, ScheduledRequest


class Lane(NamedTuple):
    """Groups whose next requests are alike. If the first of them has to wait, the scheduler looks at no other."""

    lora: str
    size_class: int  # The number of binary digits in the count of tokens to compute.


class QueueEntry(NamedTuple):
    """Entries sort by their first two fields, since no two have the same arrival."""

    slots_held: int
    arrival: int
    lane: Lane
    group: RequestGroup


class FairQueue:
    """The work of a step depends on the number of lanes, and not on how many requests wait in them."""

    def __init__(self, count_uncached: Callable[[ScheduledRequest], int]) -> None:
        self._count_uncached = count_uncached
        self._arrivals = itertools.count()
        self._groups: dict[int, RequestGroup] = {}
        self._lanes: dict[Lane, list[QueueEntry]] = {}
        self._entries: dict[RequestGroup, QueueEntry] = {}
        # These two are ordered sets.
        self.large_groups: dict[RequestGroup, None] = {}  # The groups that hold more than one slot.
        self.partly_running: dict[RequestGroup, None] = {}  # Those that run a prompt, and wait with its next choice.
        self.current_step = 0

    def group_for(self, group_id: int | None) -> RequestGroup:
        """Returns the group with this id, which may be new. A request with no id is a group of its own."""
        if group_id in self._groups:
            return self._groups[group_id]
        group = RequestGroup(next(self._arrivals), self.current_step)
        if group_id is not None:
            self._groups[group_id] = group
        return group

    def in_order(self, closed_lanes: Container[Lane]) -> Iterator[QueueEntry]:
        """Yields the entries, but skips the rest of a lane as soon as the caller has closed it."""

        def is_open(entry: QueueEntry) -> bool:
            return entry.lane not in closed_lanes

        return heapq.merge(*(itertools.takewhile(is_open, entries) for entries in self._lanes.values()))

    def steps_waited(self, group: RequestGroup) -> int:
        return self.current_step - group.waiting_since

    def add(self, request: ScheduledRequest) -> None:
        group = request.group
        group.waiting[request.id] = request
        if len(group.waiting) == 1:
            self.update(group)

    def start(self, request: ScheduledRequest) -> None:
        """A group arrives anew with each prompt, so that long lists take turns.

        It keeps its place for the other choices of the same prompt, which the prefix cache might not keep for long.
        """
        group = request.group
        group.running[request.id] = group.waiting.pop(request.id)
        request.arrival = group.arrival
        if group.waiting and group.next_request.params.prompt != request.params.prompt:
            group.arrival = next(self._arrivals)
        group.waiting_since = self.current_step
        self.update(group)

    def put_back(self, request: ScheduledRequest) -> None:
        """A preempted request gets the place that it had before it started."""
        group = request.group
        group.waiting[request.id] = group.running.pop(request.id)
        group.waiting.move_to_end(request.id, last=False)
        group.arrival = min(group.arrival, request.arrival)
        self.update(group)

    def remove(self, request: ScheduledRequest) -> None:
        group = request.group
        group.waiting.pop(request.id, None)
        group.running.pop(request.id, None)
        self.update(group)
        if request.params.group is not None and not group.waiting and not group.running:
            del self._groups[request.params.group]

    def update(self, group: RequestGroup) -> None:
        """Moves the group to its place, by its slots and by what the prefix cache now has of its next request."""
        if len(group.running) > 1:
            self.large_groups[group] = None
        else:
            self.large_groups.pop(group, None)
        self.partly_running.pop(group, None)

        old_entry = self._entries.pop(group, None)
        if old_entry:
            entries = self._lanes[old_entry.lane]
            del entries[bisect_left(entries, old_entry)]
            if not entries:
                del self._lanes[old_entry.lane]
        if not group.waiting:
            return

        request = group.next_request
        group.num_uncached = self._count_uncached(request)
        lane = Lane(request.params.lora_key, group.num_uncached.bit_length())
        entry = QueueEntry(len(group.running), group.arrival, lane, group)
        self._entries[group] = entry
        insort(self._lanes.setdefault(lane, []), entry)
        if group.running and group.newest.params.prompt == request.params.prompt:
            self.partly_running[group] = None
