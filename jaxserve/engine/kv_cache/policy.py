"""What the cache manager asks of each kind of cache. A column is a position in a page table."""

from collections.abc import Callable
from typing import Protocol

IsCached = Callable[[int], bool]  # Whether the prefix cache has the page for a column.


class CachePolicy(Protocol):
    accepts_shorter_prefixes: bool  # If it can use a cached prefix, it can use every shorter one too.

    def first_needed_column(self, num_computed: int) -> int:
        """Returns the first column that a request still reads, once it has computed this many tokens."""

    def next_release(self, first_held: int) -> int:
        """Returns how many tokens a request must have computed before it can release this column."""

    def num_columns(self, num_computed: int, up_to: int) -> int:
        """Returns how far to extend the page table now, for a request that goes on to `up_to` tokens."""

    def longest_cached_prefix(self, is_cached: IsCached, max_columns: int) -> int:
        """Returns the most columns that a request could skip."""
