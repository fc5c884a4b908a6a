"""The waiting queue. It keeps groups in order: by priority, then the fewest slots held, and ties by arrival."""

import heapq
import itertools
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from jaxserve.engine.scheduler.request import RequestGroup, ScheduledRequest


class Lane(NamedTuple):
    """Groups whose next requests are alike. If the first of them has to wait, the scheduler looks at no other."""

    lora: str
    size_class: int  # The number of binary digits in the count of tokens to compute.


class QueueEntry(NamedTuple):
    """Entries sort by their first three fields, since no two have the same arrival."""

    priority: int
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
        self._num_groups: Counter[int] = Counter()  # Those with waiting or running requests, by their priority.
        self.current_step = 0

    @property
    def has_several_priorities(self) -> bool:
        return len(self._num_groups) > 1

    @property
    def first_priority(self) -> int | None:
        """The priority of the most urgent waiting request, if any waits."""
        return min((entries[0].priority for entries in self._lanes.values()), default=None)

    def group_for(self, group_id: int | None, priority: int) -> RequestGroup:
        """Returns the group with this id, which may be new. A request with no id is a group of its own."""
        if group_id in self._groups:
            return self._groups[group_id]
        group = RequestGroup(next(self._arrivals), priority, self.current_step)
        self._num_groups[priority] += 1
        if group_id is not None:
            self._groups[group_id] = group
        return group

    def in_order(self, closed_lanes: Container[Lane]) -> Iterator[QueueEntry]:
        """Yields the entries of the first priority, but skips the rest of a lane once the caller has closed it."""
        priority = self.first_priority

        def is_open(entry: QueueEntry) -> bool:
            return entry.priority == priority and entry.lane not in closed_lanes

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
        if group.waiting or group.running:
            return
        if request.params.group is not None:
            del self._groups[request.params.group]
        self._num_groups[group.priority] -= 1
        if not self._num_groups[group.priority]:
            del self._num_groups[group.priority]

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
        entry = QueueEntry(group.priority, len(group.running), group.arrival, lane, group)
        self._entries[group] = entry
        insort(self._lanes.setdefault(lane, []), entry)
        if group.running and group.newest.params.prompt == request.params.prompt:
            self.partly_running[group] = None
