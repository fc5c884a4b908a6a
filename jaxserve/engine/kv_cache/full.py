"""The cache policy of full attention: a request reserves its whole prompt at once, and keeps every page."""

import sys

from jaxserve.engine.kv_cache.policy import IsCached
from jaxserve_sharding.padding import ceil_div


class FullAttentionPolicy:
    accepts_shorter_prefixes = True

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size

    def first_needed_column(self, num_computed: int) -> int:
        return 0

    def next_release(self, first_held: int) -> int:
        return sys.maxsize

    def num_columns(self, num_computed: int, up_to: int) -> int:
        return ceil_div(up_to, self._page_size)

    def longest_cached_prefix(self, is_cached: IsCached, max_columns: int) -> int:
        for column in range(max_columns):
            if not is_cached(column):
                return column
        return max_columns
