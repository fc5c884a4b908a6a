"""Picks the next request to admit: the first in the queue that can start without holding back one ahead of it."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxserve.engine.kv_cache.manager import KvCacheManager, PageDemand
from jaxserve.engine.scheduler import fairness
from jaxserve.engine.scheduler.fair_queue import FairQueue, Lane
from jaxserve.engine.scheduler.lora_slots import LoraSlots
from jaxserve.engine.scheduler.request import RequestGroup, ScheduledRequest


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
        """Returns the requests that should be preempted to make room for one that has waited too long for pages."""
        victims = self._victims
        self._victims = []
        return victims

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
        for _, _, lane, group in self._queue.in_order(reserved.lanes):
            request = group.next_request
            if not self._has_lora_slot(request, reserved) or self._yields_pages(request):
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
        may_start = fairness.may_prefill_beside(num_uncached, self._prefilling.values(), tokens_left)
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
        is_overdue = self._queue.steps_waited(group) >= fairness.PAGE_PATIENCE
        if may_start and is_overdue and not group.running and not self._victims:
            self._victims = fairness.victims_for_newcomer(self._queue.large_groups, demand, usage)
