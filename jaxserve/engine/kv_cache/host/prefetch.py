"""Decides when a waiting request's prefix is loaded from the host cache, and what that takes of each pool."""

from collections.abc import Sequence
from functools import partial

from jaxserve.engine.kv_cache.host.commands import Kind
from jaxserve.engine.kv_cache.host.host_cache import HostCache
from jaxserve.engine.kv_cache.host.loads import Wanted
from jaxserve.engine.kv_cache.page_pool import PageKey
from jaxserve.engine.kv_cache.policy import CachePolicy
from jaxserve.engine.kv_cache.prefixes import SNAPSHOT_GROUP, PrefixFinder
from jaxserve.engine.kv_cache.request_pages import CachedRequest
from jaxserve.planning.limits import Limits

# A load makes a request wait for a step or two. In that time a GPU would have computed more than this many tokens.
_FEWEST_TOKENS_ON_GPU = 128
_MAX_LOADS = 2  # For one wait of one request, in case what is loaded is evicted again before it can start.


class Prefetcher:
    def __init__(self, host: HostCache, finder: PrefixFinder, policies: Sequence[CachePolicy], limits: Limits) -> None:
        self._host = host
        self._finder = finder
        self._policies = policies
        self._page_size = limits.page_size
        self._fewest_tokens = _FEWEST_TOKENS_ON_GPU if limits.gpu else 1

    def estimate(self, request: CachedRequest) -> int:
        """Returns how many tokens a load would leave in the prefix cache. It looks once, since the queue asks often."""
        lookups = request.pages.host
        if lookups.estimate is None:
            lookups.estimate = self._find(request)
        return lookups.estimate

    def prefetch(self, request: CachedRequest, num_cached: int, headroom: int) -> bool:
        """Begins a load if that pays. Returns whether the request should wait, for this load or for another's."""
        lookups = request.pages.host
        if lookups.tried_from == num_cached or lookups.num_loads == _MAX_LOADS:
            return False
        num_tokens = self._find(request)
        wanted = None
        if num_tokens - num_cached >= self._fewest_tokens:
            wanted = self._wanted(request, num_tokens)
            if self._host.is_loading_any(wanted):
                return True

        lookups.estimate = 0
        lookups.tried_from = num_cached
        if not wanted or not self._has_room(wanted, headroom):
            return False
        if not lookups.num_loads:
            lookups.loaded_from = num_cached
        lookups.num_loads += 1
        self._host.begin_load(request.pages, wanted)
        return True

    def _find(self, request: CachedRequest) -> int:
        has_page = partial(self._is_in_either_cache, Kind.PAGE)
        has_snapshot = partial(self._is_in_either_cache, Kind.SNAPSHOT)
        return self._finder.find(request, has_page, has_snapshot).num_columns * self._page_size

    def _is_in_either_cache(self, kind: Kind, key: PageKey) -> bool:
        return key in self._host.pools[kind].cached or self._host.has(kind, key)

    def _wanted(self, request: CachedRequest, num_tokens: int) -> dict[Kind, Wanted]:
        """The pages go by column, so that a load which fails still leaves a prefix in every group."""
        num_columns = num_tokens // self._page_size
        hashes = request.pages.hashes
        first_columns = [policy.first_needed_column(num_tokens) for policy in self._policies]
        keys: list[PageKey] = []
        for column in range(min(first_columns), num_columns):
            keys += [(group, hashes[column]) for group, first in enumerate(first_columns) if first <= column]
        num_fresh = sum(policy.num_columns(num_tokens, len(request.tokens)) - num_columns for policy in self._policies)

        wanted = {Kind.PAGE: Wanted(keys, num_fresh)}
        if Kind.SNAPSHOT in self._host.pools:
            wanted[Kind.SNAPSHOT] = Wanted([(SNAPSHOT_GROUP, hashes[num_columns - 1])], num_fresh=1)
        return wanted

    def _has_room(self, wanted: dict[Kind, Wanted], headroom: int) -> bool:
        for kind, (keys, num_fresh) in wanted.items():
            pool = self._host.pools[kind]
            present = [pool.cached[key] for key in keys if key in pool.cached]
            num_needed = len(keys) - len(present) + pool.count_free(present) + num_fresh
            if kind is Kind.PAGE:
                num_needed += headroom
            if num_needed > pool.num_free:
                return False
        return True
