"""Finds the longest prefix of a request that a cache has, in a form that every kind of layer can use."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxserve.engine.kv_cache.page_pool import PageKey, page_hash
from jaxserve.engine.kv_cache.policy import CachePolicy, IsCached
from jaxserve.engine.kv_cache.request_pages import CachedRequest

HasKey = Callable[[PageKey], bool]

SNAPSHOT_GROUP = 0  # The pool of recurrent states has only one.


class Prefix(NamedTuple):
    num_columns: int
    num_in_pages: int  # The attention layers alone could skip this many columns.


class PrefixFinder:
    def __init__(self, page_size: int, policies: Sequence[CachePolicy], *, has_states: bool) -> None:
        self._page_size = page_size
        self._policies = policies
        self._has_states = has_states

    def find(self, request: CachedRequest, has_page: HasKey, has_snapshot: HasKey) -> Prefix:
        num_in_pages = self._columns_in_pages(request, request.max_cached_tokens // self._page_size, has_page)
        num_columns = num_in_pages
        while self._has_states and num_columns:
            with_snapshot = self._columns_to_snapshot(request, num_columns, has_snapshot)
            if all(policy.accepts_shorter_prefixes for policy in self._policies):
                return Prefix(with_snapshot, num_in_pages)
            num_columns = self._columns_in_pages(request, with_snapshot, has_page)
            if num_columns == with_snapshot:
                break
        return Prefix(num_columns, num_in_pages)

    def hash_at(self, request: CachedRequest, column: int) -> bytes:
        """Returns the hash of one of the request's full pages. Each is computed once, and only when it is needed."""
        hashes = request.pages.hashes
        while len(hashes) <= column:
            previous = hashes[-1] if hashes else request.pages.root_hash
            start = len(hashes) * self._page_size
            hashes.append(page_hash(previous, request.tokens[start : start + self._page_size]))
        return hashes[column]

    def _columns_in_pages(self, request: CachedRequest, num_columns: int, has_page: HasKey) -> int:
        """Returns the longest cached prefix that every group of pages can use, up to this many columns."""

        def is_cached(group: int) -> IsCached:
            return lambda column: has_page((group, self.hash_at(request, column)))

        groups = sorted(enumerate(self._policies), key=lambda item: not item[1].accepts_shorter_prefixes)
        while groups:
            before = num_columns
            for group, policy in groups:
                num_columns = policy.longest_cached_prefix(is_cached(group), num_columns)
            if num_columns == before:
                break
            groups = [(group, policy) for group, policy in groups if not policy.accepts_shorter_prefixes]
        return num_columns

    def _columns_to_snapshot(self, request: CachedRequest, max_columns: int, has_snapshot: HasKey) -> int:
        for num_columns in range(max_columns, 0, -1):
            if has_snapshot((SNAPSHOT_GROUP, self.hash_at(request, num_columns - 1))):
                return num_columns
        return 0
