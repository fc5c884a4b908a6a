"""The cache policy of sliding-window attention: a request holds only its window and the chunk that it computes."""

from jaxserve.engine.kv_cache.policy import IsCached
from jaxserve_sharding.padding import ceil_div


class SlidingWindowPolicy:
    accepts_shorter_prefixes = False  # The window before an earlier point may have been evicted.

    def __init__(self, page_size: int, window: int, max_pages: int) -> None:
        """`max_pages` is enough for the window and the largest chunk."""
        self._page_size = page_size
        self._window = window
        self._max_pages = max_pages

    def first_needed_column(self, num_computed: int) -> int:
        first_visible = max(num_computed - self._window + 1, 0)  # To the next token.
        return first_visible // self._page_size

    def next_release(self, first_held: int) -> int:
        return (first_held + 1) * self._page_size + self._window - 1

    def num_columns(self, num_computed: int, up_to: int) -> int:
        return min(ceil_div(up_to, self._page_size), self.first_needed_column(num_computed) + self._max_pages)

    def longest_cached_prefix(self, is_cached: IsCached, max_columns: int) -> int:
        """A prefix can be used if the window before its end is cached. Earlier pages do not matter."""
        end = max_columns
        column = end - 1
        while column >= self.first_needed_column(end * self._page_size):
            if not is_cached(column):
                end = column
            column -= 1
        return end
