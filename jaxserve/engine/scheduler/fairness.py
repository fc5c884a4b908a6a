"""The rules by which client requests share the engine. Each is one group, however many choices and prompts it has.

- Slots: a free one goes to the group that holds the fewest, and ties go by arrival (see `fair_queue.py`).
- Tokens: decoding requests get theirs first. A long prompt keeps half of the rest, and offers half to shorter ones.
- Pages: the group with the most slots is preempted first. With over half of the pool, it makes room for a newcomer.
- Passing: a request that waits for pages or for a LoRA slot is overtaken only in ways that bound its wait.

These rules hold among requests of one priority. `priorities.py` has those between priorities.
"""

from collections.abc import Collection, Iterable

from jaxserve.engine.kv_cache.manager import CacheUsage, PageDemand
from jaxserve.engine.scheduler.request import RequestGroup, ScheduledRequest

# These count steps. A short wait for pages often ends by itself, which wastes no work. A wait for a LoRA slot lets the
# adapters that are loaded serve more requests for each swap.
PAGE_PATIENCE = 4
LORA_PATIENCE = 64

# The requests that pass one that waits for pages may hold this share of the pool, or if that is more, this many pages
# in each cache group.
PASSING_SHARE = 1 / 16
PASSING_PAGES = 4


def tokens_kept(tokens_left: int) -> int:
    """Returns what a prompt keeps of a step's token budget, however many shorter prompts there are."""
    return tokens_left - tokens_left // 2


def may_prefill_beside(num_uncached: int, prefilling: Collection[ScheduledRequest], tokens_left: int) -> bool:
    """Prompts of similar length go one after the other. Side by side, all of them would end as late as the last."""
    if not prefilling:
        return True
    shortest = min(request.num_uncomputed for request in prefilling)
    return 2 * num_uncached <= max(shortest, tokens_left)


def pages_for_passing(
    passed: RequestGroup, demand: PageDemand, running: Iterable[ScheduledRequest], usage: CacheUsage
) -> int:
    """Returns how many pages later arrivals may still take. The request that they pass fits once earlier ones end.

    Each request counts with its headroom, as it does for admission.
    """
    share = max(int(usage.total * PASSING_SHARE), PASSING_PAGES * usage.headroom)
    allowed = min(share, usage.total - demand.num_pages)
    taken = sum(request.pages.num_held + usage.headroom for request in running if request.arrival > passed.arrival)
    return allowed - taken


def yields_to_choices(group: RequestGroup, partly_running: Iterable[RequestGroup], usage: CacheUsage) -> bool:
    """Returns whether a large prompt lets earlier groups start their other choices first, while pages are scarce.

    Choices that run side by side share their prompt's pages. With another prompt in each slot, far fewer would fit.
    """
    if group.running:
        return False
    earlier = (other for other in partly_running if other.priority == group.priority and other.arrival < group.arrival)
    return any(not _holds_most_pages(other, usage) for other in earlier)


def delays_lora_swap(request: ScheduledRequest, running: Iterable[ScheduledRequest]) -> bool:
    """Returns whether the request may outlast the present users of its adapter, whose slot would be free first."""
    steps_left: dict[str, int] = {}
    for other in running:
        lora = other.params.lora_key
        if lora:
            steps_left[lora] = max(steps_left.get(lora, 0), other.max_new_tokens)
    soonest = min(steps_left, key=steps_left.__getitem__)
    return request.params.lora_key == soonest and request.max_new_tokens >= steps_left[soonest]


def choose_victim(large_groups: Collection[RequestGroup], running: dict[int, ScheduledRequest]) -> ScheduledRequest:
    """Returns the request to preempt when pages run out. The oldest is chosen only if it is alone, so it finishes."""
    priority = max(request.priority for request in running.values())
    large_groups = [group for group in large_groups if group.priority == priority]
    candidates = _largest(large_groups).running if large_groups else running
    return next(request for request in reversed(candidates.values()) if request.priority == priority)


def victims_for_newcomer(
    large_groups: Collection[RequestGroup], demand: PageDemand, usage: CacheUsage
) -> list[ScheduledRequest]:
    """Returns the requests to preempt for a group that holds no slot. There are none unless that is enough and fair."""
    if not large_groups:
        return []
    group = _largest(large_groups)
    if not _holds_most_pages(group, usage):
        return []
    candidates = list(group.running.values())[1:]
    pages_kept = group.pages_held
    shortfall = demand.shortfall
    victims: list[ScheduledRequest] = []
    while candidates and shortfall > 0:
        victim = candidates.pop()
        victims.append(victim)
        pages_kept -= victim.pages.num_own
        shortfall -= victim.pages.num_own + usage.headroom
    if shortfall > 0 or pages_kept < demand.num_pages:
        return []
    return victims


def _holds_most_pages(group: RequestGroup, usage: CacheUsage) -> bool:
    return group.pages_held > usage.total // 2


def _largest(groups: Collection[RequestGroup]) -> RequestGroup:
    return max(groups, key=lambda group: (len(group.running), group.arrival))
