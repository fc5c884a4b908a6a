"""The rules of `--scheduling-policy priority`. The lowest number is the most urgent, and equals share fairly.

- Order: no request starts while a more urgent one waits, and urgent prompts get a step's tokens first.
- Preemption: a waiting request takes the slots, pages and LoRA slots that it needs from less urgent ones.
- Victims: the least urgent goes first, and of those the newest.
"""

from collections.abc import Iterable

from jaxserve.engine.kv_cache.manager import CacheUsage, PageDemand
from jaxserve.engine.scheduler.request import ScheduledRequest


def outranked(priority: int, running: Iterable[ScheduledRequest]) -> list[ScheduledRequest]:
    """Returns the requests that must give way to this priority, first victim first. `running` has the oldest first."""
    less_urgent = [request for request in running if request.priority > priority]
    less_urgent.sort(key=lambda request: request.priority)
    return less_urgent[::-1]


def victims_for_pages(
    candidates: list[ScheduledRequest], demand: PageDemand, usage: CacheUsage
) -> list[ScheduledRequest]:
    """Returns the first candidates whose pages cover the shortfall, or all of them."""
    shortfall = demand.shortfall
    victims = []
    for request in candidates:
        if shortfall <= 0:
            break
        victims.append(request)
        shortfall -= request.pages.num_own + usage.headroom
    return victims


def victims_for_lora_slot(priority: int, running: Iterable[ScheduledRequest]) -> list[ScheduledRequest]:
    """Returns the users of one adapter, if it has only less urgent ones."""
    users: dict[str, list[ScheduledRequest]] = {}
    for request in running:
        if request.params.lora_key:
            users.setdefault(request.params.lora_key, []).append(request)
    least_urgent = max(users.values(), key=_most_urgent, default=[])
    if least_urgent and _most_urgent(least_urgent) > priority:
        return least_urgent
    return []


def _most_urgent(requests: list[ScheduledRequest]) -> int:
    return min(request.priority for request in requests)
