"""Picks the next request to admit: the first in the queue that can start without holding back one ahead of it."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxserve.engine.kv_cache.manager import KvCacheManager, PageDemand
from jaxserve.engine.scheduler import fairness, priorities
from jaxserve.engine.scheduler.fair_queue import FairQueue, Lane
from jaxserve.engine.scheduler.lora_slots import LoraSlots
from jaxserve.engine.scheduler.request import RequestGroup, ScheduledRequest
from jaxserve_sharding.padding import ceil_div


class Admissible(NamedTuple):
    request: ScheduledRequest
    num_cached: int  # The tokens that the prefix cache has for it.


@dataclass
class _Reservations:
    """What a walk along the queue keeps back for the requests that it has passed."""

    lanes: dict[Lane, RequestGroup] = field(default_factory=dict)  # Each with the group that has to wait in it.
    num_slots: int = 0
    pages_for_others: int | None = None  # If one of them waits for pages, later requests may take only this many.
    lora: str = ""  # The first adapter that has waited too long for a LoRA slot.


class AdmissionPolicy:
    """Picks the next waiting request to start. It also reorders the queue, and begins loads from the host cache."""

    def __init__(
        self,
        queue: FairQueue,
        cache: KvCacheManager,
        lora_slots: LoraSlots,
        running: Mapping[int, ScheduledRequest],
        prefilling: Mapping[int, ScheduledRequest],
        max_num_seqs: int,
    ) -> None:
        self._queue = queue
        self._cache = cache
        self._lora_slots = lora_slots
        self._running = running
        self._prefilling = prefilling
        self._max_num_seqs = max_num_seqs
        self._victims: list[ScheduledRequest] = []

    def take_victims(self) -> list[ScheduledRequest]:
        """Returns the requests to preempt for a waiting one that is more urgent, or has waited too long for pages."""
        victims = self._victims
        self._victims = []
        return victims

    def victims_for_slots(self, token_budget: int) -> list[ScheduledRequest]:
        """Returns the requests that must leave their slots to the more urgent ones that the next step could start."""
        if not self._queue.has_several_priorities:
            return []
        priority = self._queue.first_priority
        if priority is None:
            return []
        num_wanted = 0
        num_tokens = 0
        for entry in itertools.islice(self._queue.in_order(closed_lanes=()), self._max_num_seqs):
            if num_tokens >= token_budget:
                break
            num_starting = min(len(entry.group.waiting), ceil_div(token_budget - num_tokens, entry.group.num_uncached))
            num_wanted += num_starting
            num_tokens += num_starting * entry.group.num_uncached
        num_missing = num_wanted - (self._max_num_seqs - len(self._running))
        return self._outranked(priority)[: max(num_missing, 0)]

    def estimate_prompt_tokens(self, limit: int) -> int:
        """Returns about how many prompt tokens a step could compute now. It stops counting once it has `limit`."""
        total = sum(request.num_uncomputed for request in self._prefilling.values())
        num_free_slots = self._max_num_seqs - len(self._running)
        for entry in itertools.islice(self._queue.in_order(closed_lanes=()), num_free_slots):
            has_more_to_start = len(entry.group.waiting) > 1 and num_free_slots > 1
            if total >= limit or has_more_to_start:  # A list of prompts may well fill the step.
                return limit
            total += entry.group.num_uncached
        return total

    def choose(self, tokens_left: int) -> Admissible | None:
        """`tokens_left` is what remains of the step's token budget."""
        num_free_slots = self._max_num_seqs - len(self._running)
        if not num_free_slots:
            return None
        reserved = _Reservations()
        chosen = None
        for _, _, _, lane, group in self._queue.in_order(reserved.lanes):
            request = group.next_request
            if not self._has_lora_slot(request, reserved):
                self._wait_for_lora_slot(request)
                reserved.lanes[lane] = group
            elif self._yields_pages(request):
                reserved.lanes[lane] = group
            elif not self._is_ready(request):
                reserved.num_slots += 1
            elif chosen := self._check_pages(request, tokens_left, reserved):
                break
            else:
                reserved.num_slots += 1
                if not request.pages.is_loading:  # Those behind it may begin their loads too.
                    reserved.lanes[lane] = group
            if reserved.num_slots == num_free_slots:
                break
            is_overdue = self._queue.steps_waited(group) >= fairness.LORA_PATIENCE
            if is_overdue and not reserved.lora and not self._lora_slots.in_use(request.params.lora_key):
                reserved.lora = request.params.lora_key

        for group in reserved.lanes.values():  # What it had in the prefix cache may be gone, which changes its lane.
            self._queue.update(group)
        return chosen

    def _has_lora_slot(self, request: ScheduledRequest, reserved: _Reservations) -> bool:
        """Once a request ahead has waited too long for a slot, the one that is free, or frees first, is kept for it."""
        lora = request.params.lora_key
        if not lora:
            return True
        is_one_reserved = reserved.lora not in ("", lora)
        if not self._lora_slots.in_use(lora):
            return self._lora_slots.num_free > int(is_one_reserved)
        if is_one_reserved and not self._lora_slots.num_free:
            return not fairness.delays_lora_swap(request, self._running.values())
        return True

    def _wait_for_lora_slot(self, request: ScheduledRequest) -> None:
        if not self._queue.has_several_priorities or self._victims:
            return
        if not self._lora_slots.num_free and not self._lora_slots.in_use(request.params.lora_key):
            self._victims = priorities.victims_for_lora_slot(request.priority, self._running.values())

    def _outranked(self, priority: int) -> list[ScheduledRequest]:
        if not self._queue.has_several_priorities:
            return []
        return priorities.outranked(priority, self._running.values())

    def _yields_pages(self, request: ScheduledRequest) -> bool:
        """Pages are scarce once half are in use, and a prompt is large if the pool cannot hold one for each slot."""
        if not self._queue.partly_running or not self._cache.prefix_caching:
            return False
        usage = self._cache.usage
        if usage.used <= usage.total // 2:
            return False
        num_uncached = len(request.tokens) - self._cache.lookup(request)
        if num_uncached <= usage.total_tokens // self._max_num_seqs:
            return False
        return fairness.yields_to_choices(request.group, self._queue.partly_running, usage)

    def _is_ready(self, request: ScheduledRequest) -> bool:
        """A group computes one prompt at a time, so its first choice is through a prompt before another has a token."""
        if request.pages.is_loading or any(other.group is request.group for other in self._prefilling.values()):
            return False
        return not request.grammar or request.grammar.prepare(request.tokens, request.num_in_flight)

    def _check_pages(self, request: ScheduledRequest, tokens_left: int, reserved: _Reservations) -> Admissible | None:
        """The request may start if its pages are free, and each running request can still grow."""
        num_cached = self._cache.lookup(request)
        if self._cache.should_wait(request, num_cached, self._prefilling.values()):
            return None
        demand = self._cache.demand(request, num_cached)
        if reserved.pages_for_others is not None and demand.num_pages >= reserved.pages_for_others:
            return None

        num_uncached = len(request.tokens) - num_cached
        ahead = [other for other in self._prefilling.values() if other.priority <= request.priority]
        may_start = fairness.may_prefill_beside(num_uncached, ahead, tokens_left)
        if request.num_in_flight:  # It was preempted, and a token of it is still on its way.
            may_start = False
        if demand.shortfall > 0:
            self._wait_for_pages(request.group, demand, reserved, may_start=may_start)
            return None
        if self._cache.prefetch(request, num_cached):
            return None
        return Admissible(request, num_cached) if may_start else None

    def _wait_for_pages(
        self, group: RequestGroup, demand: PageDemand, reserved: _Reservations, *, may_start: bool
    ) -> None:
        usage = self._cache.usage
        if reserved.pages_for_others is None:
            reserved.pages_for_others = fairness.pages_for_passing(group, demand, self._running.values(), usage)
        if not may_start or self._victims:
            return
        is_overdue = self._queue.steps_waited(group) >= fairness.PAGE_PATIENCE
        if outranked := self._outranked(group.priority):
            self._victims = priorities.victims_for_pages(outranked, demand, usage)
        elif is_overdue and not group.running:
            equals = [other for other in self._queue.large_groups if other.priority == group.priority]
            self._victims = fairness.victims_for_newcomer(equals, demand, usage)
