"""The policy by which client requests share the engine. Each is one group, however many choices and prompts it has.

- Slots: a free one goes to the group that holds the fewest, and ties go by arrival (see `fair_queue.py`).
- Tokens: decoding requests get theirs first. A long prompt keeps half of the rest, and offers half to shorter ones.
- Pages: the group with the most slots is preempted first. With over half of the pool, it makes room for a newcomer.
- Passing: a request that waits for pages or for an adapter's slot is passed only in ways that bound its wait.
"""

from collections.abc import Collection, Iterable

from jaxserve.engine.scheduler.request import Request, RequestGroup

# In steps. A short wait for pages often ends by itself, which wastes no work. A wait for an adapter's slot lets the
# adapters that are in place serve more requests for each swap.
PAGE_PATIENCE = 4
ADAPTER_PATIENCE = 64

# Those that pass a request that waits for pages may hold this share of the pool, or this many pages if that is more.
PASSING_SHARE = 1 / 16
PASSING_PAGES = 4


def tokens_kept(tokens_left: int) -> int:
    """What a prompt keeps of a step's tokens, however many shorter ones there are."""
    return tokens_left - tokens_left // 2


def may_prefill_beside(uncached: int, prefilling: Collection[Request], tokens_left: int) -> bool:
    """Prompts of like length go one after the other: side by side, all of them would end as late as the last."""
    if not prefilling:
        return True
    shortest = min(request.uncomputed for request in prefilling)
    return 2 * uncached <= max(shortest, tokens_left)


def pages_for_passing(passed: RequestGroup, pages_needed: int, running: Iterable[Request], pool_size: int) -> int:
    """What later arrivals may still take. The request that they pass fits once the earlier ones have ended.

    Each request counts with one more page than it has, as it does for admission.
    """
    share = max(int(pool_size * PASSING_SHARE), PASSING_PAGES)
    allowed = min(share, pool_size - pages_needed)
    taken = sum(len(request.pages) + 1 for request in running if request.arrival > passed.arrival)
    return allowed - taken


def yields_to_choices(group: RequestGroup, partly_running: Iterable[RequestGroup], pool_size: int) -> bool:
    """Whether a large prompt lets earlier groups start their other choices first, while pages are scarce.

    Choices that run side by side share their prompt's pages. With a prompt for each slot, far fewer would fit.
    """
    if group.running:
        return False
    return any(other.arrival < group.arrival and not _hoards(other, pool_size) for other in partly_running)


def delays_adapter_swap(request: Request, running: Iterable[Request]) -> bool:
    """Whether the request may outlast the present users of its adapter, and theirs is the slot that frees first."""
    steps_left: dict[str, int] = {}
    for other in running:
        if adapter := other.order.adapter:
            steps_left[adapter] = max(steps_left.get(adapter, 0), other.output_left)
    soonest = min(steps_left, key=steps_left.__getitem__)
    return request.order.adapter == soonest and request.output_left >= steps_left[soonest]


def choose_victim(crowds: Collection[RequestGroup], running: dict[int, Request]) -> Request:
    """The request to preempt for another's next page. The oldest is never chosen unless it is alone, so it finishes."""
    candidates = _largest(crowds).running if crowds else running
    return next(reversed(candidates.values()))


def victims_for_newcomer(
    crowds: Collection[RequestGroup], pages_needed: int, shortfall: int, pool_size: int
) -> list[Request]:
    """The requests to preempt for a group that holds no slot. There are none unless that is enough, and is fair."""
    if not crowds:
        return []
    group = _largest(crowds)
    if not _hoards(group, pool_size):
        return []
    _, *others = group.running.values()
    held = group.pages_held
    victims: list[Request] = []
    while others and shortfall > 0:
        victim = others.pop()
        victims.append(victim)
        held -= victim.own_pages
        shortfall -= victim.own_pages + 1  # Admission also leaves a page free for each running request.
    return victims if shortfall <= 0 and held >= pages_needed else []


def _hoards(group: RequestGroup, pool_size: int) -> bool:
    return group.pages_held > pool_size // 2


def _largest(crowds: Collection[RequestGroup]) -> RequestGroup:
    return max(crowds, key=lambda group: (len(group.running), group.arrival))
