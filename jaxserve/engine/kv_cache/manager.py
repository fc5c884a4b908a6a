"""Gives requests their KV pages and recurrent states, and keeps the prefix cache. This is all that the scheduler calls.

A request's life is `lookup`, then `allocate` and `commit` for each of its rows, and `free`. Devices run steps in order,
so a page may be given away while an earlier step that uses it is still in flight.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxserve.engine.kv_cache.full import FullAttentionPolicy
from jaxserve.engine.kv_cache.host.commands import Kind
from jaxserve.engine.kv_cache.host.host_cache import Copiers, HostCache
from jaxserve.engine.kv_cache.host.prefetch import Prefetcher
from jaxserve.engine.kv_cache.host.stores import StoreQueue
from jaxserve.engine.kv_cache.page_pool import PagePool
from jaxserve.engine.kv_cache.policy import CachePolicy
from jaxserve.engine.kv_cache.prefixes import PrefixFinder
from jaxserve.engine.kv_cache.recurrent import RecurrentStatePolicy, StateChanges
from jaxserve.engine.kv_cache.request_pages import CachedRequest, HostLookups, PageTable
from jaxserve.engine.kv_cache.sliding_window import SlidingWindowPolicy
from jaxserve.planning.limits import Limits


class CacheUsage(NamedTuple):
    """All but the last field count pages."""

    used: int
    total: int
    headroom: int  # Admission leaves this many free for each running request, so that it can grow once.
    total_tokens: int


class PageDemand(NamedTuple):
    """What it would take to admit a request."""

    num_pages: int  # With those from the prefix cache.
    shortfall: int  # If this is above 0, that many more pages would have to be free.


@dataclass(slots=True)
class PageChanges:
    """What one step changes."""

    table_updates: list[int] = field(default_factory=list)  # A group, a slot, a column and a page for each, end to end.
    newly_cached: list[int] = field(default_factory=list)  # These entered the prefix cache before they were computed.
    states: StateChanges = field(default_factory=StateChanges)


class KvCacheManager:
    def __init__(self, limits: Limits, *, prefix_caching: bool, copiers: Copiers | None = None) -> None:
        """With `copiers`, the prefix cache has the host cache behind it."""
        self.prefix_caching = prefix_caching
        self._page_size = limits.page_size
        self._total_tokens = limits.kv_cache_tokens
        self._pool = PagePool(limits.num_pages)
        self._state_pool = PagePool(limits.num_states)
        self._policies = [_make_policy(window, limits) for window in limits.cache.windows]
        self._finder = PrefixFinder(limits.page_size, self._policies, has_states=limits.num_states > 0)
        self._hash = self._finder.hash_at

        self.host = None
        self._prefetcher = None
        stores: dict[Kind, StoreQueue] = {}
        if copiers:
            pools = {Kind.PAGE: self._pool}
            if limits.num_states:
                pools[Kind.SNAPSHOT] = self._state_pool
            self.host = HostCache(copiers, pools)
            self._prefetcher = Prefetcher(self.host, self._finder, self._policies, limits)
            stores = self.host.stores
        self._stores = stores.get(Kind.PAGE)

        self._states = None
        if limits.num_states:
            self._states = RecurrentStatePolicy(
                limits, self._state_pool, self._hash, stores.get(Kind.SNAPSHOT), prefix_caching=prefix_caching
            )
        self._draft_group = None  # Requests share a drafter's KV in these pages, unless it needs a state as well.
        if limits.cache.draft and not any(limits.cache.draft.states.values()):
            self._draft_group = limits.cache.windows.index(None)
        self._num_running = 0
        self._changes = PageChanges()
        self._behind_windows: list[int] = []  # The current step still reads these.

    @property
    def usage(self) -> CacheUsage:
        pool = self._pool
        num_used = pool.size - pool.num_free
        return CacheUsage(num_used, pool.size, len(self._policies), self._total_tokens)

    def lookup(self, request: CachedRequest) -> int:
        """Returns the number of tokens in the longest cached prefix that every kind of layer can use."""
        if not self.prefix_caching:
            return 0
        has_page = self._pool.cached.__contains__
        has_snapshot = self._state_pool.cached.__contains__
        prefix = self._finder.find(request, has_page, has_snapshot)
        request.pages.num_in_pages = prefix.num_in_pages * self._page_size
        return prefix.num_columns * self._page_size

    def estimate_uncached(self, request: CachedRequest) -> int:
        """Returns how many tokens a waiting request is likely to compute, with what the host cache has for it."""
        num_on_host = self._prefetcher.estimate(request) if self._prefetcher else 0
        return len(request.tokens) - max(self.lookup(request), num_on_host)

    def prefetch(self, request: CachedRequest, num_cached: int) -> bool:
        """Returns whether a request that has room to start should wait for more of its prefix from the host cache."""
        if self._prefetcher is None:
            return False
        return self._prefetcher.prefetch(request, num_cached, self._headroom())

    def cancel_prefetch(self, request: CachedRequest) -> None:
        if self.host and request.pages.is_loading:
            self.host.cancel_load(request.pages)

    def demand(self, request: CachedRequest, num_cached: int) -> PageDemand:
        """Says what a waiting request needs in order to start after the prefix that `lookup` found."""
        tables = self._tables_from_cache(request, num_cached)
        shared = [page for table in tables for page in table.held]
        num_fresh = sum(self._missing_columns(tables, num_cached, len(request.tokens)))
        num_taken = num_fresh + self._pool.count_free(shared)
        shortfall = num_taken + self._headroom() - self._pool.num_free
        return PageDemand(len(shared) + num_fresh, shortfall)

    def should_wait(self, request: CachedRequest, num_cached: int, prefilling: Iterable[CachedRequest]) -> bool:
        """Returns whether a prompt that has begun is about to cache more of the request, or no state is free yet."""
        if self._states and self._states.should_wait(request, num_cached):
            return True
        column = request.pages.num_in_pages // self._page_size
        if not self.prefix_caching or column >= request.max_cached_tokens // self._page_size:
            return False
        for other in prefilling:
            num_full_columns = len(other.tokens) // self._page_size
            is_ahead = other.pages.num_cached_columns <= column < num_full_columns
            if is_ahead and self._hash(other, column) == self._hash(request, column):
                return True
        return False

    def allocate(self, request: CachedRequest, up_to: int, *, keep_headroom: bool = False) -> bool:
        """Makes room for the request to grow to `up_to` tokens, in all groups or in none. Returns whether it did.

        A sliding window gets no more than one chunk ahead, so ask again before each chunk. A request that holds nothing
        yet first takes its `num_computed` tokens from the prefix cache.
        """
        pages = request.pages
        if up_to <= pages.capacity:
            return True
        is_new = not pages.tables
        tables = pages.tables
        shared = []
        if is_new:
            tables = self._tables_from_cache(request, request.num_computed)
            shared = [page for table in tables for page in table.held]
        missing = self._missing_columns(tables, request.num_computed, up_to)
        num_needed = sum(missing)
        if shared:
            num_needed += self._pool.count_free(shared)
        if keep_headroom:
            num_needed += self._headroom()
        if num_needed > self._pool.num_free:
            return False

        if is_new and self._states:
            self._states.start(request)
        self._pool.share(shared)
        if self._stores and shared:
            self._stores.offer_hits(shared)
        num_columns = sys.maxsize
        for table, count in zip(tables, missing, strict=True):
            table.pages += self._pool.take(count)
            num_columns = min(num_columns, len(table.pages))
        pages.capacity = num_columns * self._page_size
        if is_new:
            self._start(request, tables)
        return True

    def reserve(self, request: CachedRequest, up_to: int) -> int:
        """Allocates for speculation, if the pages can be spared. Returns how many tokens the request has room for."""
        self.allocate(request, up_to, keep_headroom=True)
        return request.pages.capacity

    def allocate_drafts(self, request: CachedRequest, length: int, num_drafts: int) -> int:
        """Makes room for as many draft tokens after the first `length` as can be spared, and returns how many."""
        if self._states:
            num_drafts = min(num_drafts, self._states.room_for_drafts())
        return min(num_drafts, self.reserve(request, length + num_drafts) - length)

    def accept_drafts(self, request: CachedRequest, num_accepted: int) -> None:
        """Follows the output of a running request's row with drafts, once `num_computed` counts the accepted ones."""
        if self._states:
            self._states.accept_drafts(request, num_accepted)

    def mark_draft_kv(self, request: CachedRequest, num_tokens: int) -> None:
        """Records that a draft model has computed its KV for the request's first tokens."""
        pages = request.pages
        if self._draft_group is not None:
            num_columns = num_tokens // self._page_size
            table = pages.tables[self._draft_group]
            self._pool.with_draft_kv.update(table.pages[pages.num_draft_columns : num_columns])
            pages.num_draft_columns = num_columns

    def count_draft_kv(self, request: CachedRequest) -> int:
        """Returns how many of the request's first tokens lie in full pages that have a draft model's KV."""
        pages = request.pages
        if self._draft_group is not None:
            table = pages.tables[self._draft_group]
            for page in table.pages[pages.num_draft_columns :]:
                if page not in self._pool.with_draft_kv:
                    break
                pages.num_draft_columns += 1
        return pages.num_draft_columns * self._page_size

    def commit(self, request: CachedRequest, row_start: int, row_end: int, reach: int) -> None:
        """Records that the step computes the request from `row_start` to `num_computed`, and drafts up to `row_end`.

        With the drafts that are still in flight, and those that a drafter makes, it may write KV up to `reach`. Full
        pages are cached at once, because a layer writes all of a step's KV before it reads any. The call may be skipped
        while `reach` is below `next_commit`.
        """
        pages = request.pages
        page_size = self._page_size
        next_commit = sys.maxsize
        if self.prefix_caching:
            self._changes.newly_cached += self._cache_full_pages(request)
            next_commit = (pages.num_cached_columns + 1) * page_size

        for group, table in enumerate(pages.tables):
            while table.num_on_device * page_size < reach:
                column = table.num_on_device
                self._changes.table_updates += group, request.slot, column, table.pages[column]
                table.num_on_device += 1
            policy = self._policies[group]
            next_release = policy.next_release(table.first_held)
            if request.num_computed >= next_release:
                first_needed = policy.first_needed_column(request.num_computed)
                self._behind_windows += table.pages[table.first_held : first_needed]
                table.first_held = first_needed
                next_release = policy.next_release(first_needed)
            next_commit = min(next_commit, next_release, table.num_on_device * page_size + 1)
        if self._states:
            self._states.commit(request, row_start, row_end)
            next_commit = 0  # Every row has segments.
        pages.next_commit = next_commit

    def finish_step(self) -> PageChanges:
        """Follows a step's last commit. Only now are pages behind a window released, or that step might reuse them."""
        self._pool.release(self._behind_windows)
        self._behind_windows.clear()
        changes = self._changes
        self._changes = PageChanges()
        if self._states:
            changes.states = self._states.finish_step()
        return changes

    def free(self, request: CachedRequest) -> None:
        pages = request.pages
        for table in pages.tables:
            self._pool.release(reversed(table.held))  # A prefix's end is of no use without its start.
        if self._states:
            self._states.free(request)
        pages.tables = []
        pages.capacity = 0
        pages.host = HostLookups()
        self._num_running -= 1

    def cache_output(self, request: CachedRequest) -> None:
        """Caches the last full pages of a request that has finished, for the next turn of its conversation."""
        if self.prefix_caching:
            self._cache_full_pages(request)
        if self._states:
            self._states.cache_output(request)

    def evict_step(self, changes: PageChanges) -> None:
        """Takes what a step wrote out of the prefix cache, because it may hold NaN."""
        self._pool.evict(changes.newly_cached)
        if self._states:
            self._states.evict(changes.states)

    def evict_request(self, request: CachedRequest) -> None:
        """Does the same with all pages of a request. A NaN in a state would have shown in the step that wrote it."""
        for table in request.pages.tables:
            if self.host:
                self.host.forget(Kind.PAGE, self._pool.keys_of(table.held))
            self._pool.evict(table.held)

    def _headroom(self) -> int:
        return self._num_running * len(self._policies)

    def _tables_from_cache(self, request: CachedRequest, num_cached: int) -> list[PageTable]:
        tables = []
        for group, policy in enumerate(self._policies):
            first_needed = policy.first_needed_column(num_cached)
            pages = [0] * first_needed
            for digest in request.pages.hashes[first_needed : num_cached // self._page_size]:
                pages.append(self._pool.cached[group, digest])
            tables.append(PageTable(pages, first_needed))
        return tables

    def _missing_columns(self, tables: list[PageTable], num_computed: int, up_to: int) -> list[int]:
        missing = []
        for table, policy in zip(tables, self._policies, strict=True):
            missing.append(max(policy.num_columns(num_computed, up_to) - len(table.pages), 0))
        return missing

    def _start(self, request: CachedRequest, tables: list[PageTable]) -> None:
        """The scheduler sends a new request's tables to the device whole, as they are now."""
        for table in tables:
            table.num_on_device = len(table.pages)
        pages = request.pages
        pages.tables = tables
        pages.num_hit_columns = request.num_computed // self._page_size
        pages.num_cached_columns = pages.num_hit_columns
        pages.num_draft_columns = 0
        pages.next_commit = 0
        self._num_running += 1

    def _cache_full_pages(self, request: CachedRequest) -> list[int]:
        """A page's hash needs all of its tokens, and the latest ones may still be on the device."""
        pages = request.pages
        num_full = min(request.num_computed, len(request.tokens)) // self._page_size
        newly_cached = []
        while pages.num_cached_columns < num_full:
            column = pages.num_cached_columns
            digest = self._hash(request, column)
            for group, table in enumerate(pages.tables):
                if column >= table.first_held:
                    self._pool.cache(table.pages[column], (group, digest))
                    newly_cached.append(table.pages[column])
                    if self._stores:
                        self._stores.offer((group, digest))
            pages.num_cached_columns += 1
        return newly_cached


def _make_policy(window: int | None, limits: Limits) -> CachePolicy:
    if window is None:
        return FullAttentionPolicy(limits.page_size)
    max_pages = limits.cache.window_pages(window, limits.max_num_batched_tokens)
    return SlidingWindowPolicy(limits.page_size, window, max_pages)
