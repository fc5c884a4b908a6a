"""Tracks the pages of the KV cache: how many requests use each one, and which ones hold a cached prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

PageKey = tuple[int, bytes]  # A page's cache group, and the hash of its tokens and of all tokens before them.


def root_hash(cache_salt: str, lora: str) -> bytes:
    """Returns what precedes a request's first page. It uses another hash function, so no salt can imitate a page."""
    return hashlib.blake2s(f"{lora}:{cache_salt}".encode()).digest()


def page_hash(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Returns the hash of a full page. It is cryptographic, since a collision would leak one user's KV to another."""
    return hashlib.sha256(previous + array("i", tokens).tobytes()).digest()


class PagePool:
    """Pages count from 1, because page 0 stands for no page. A free page stays cached until it is taken again.

    Recurrent states have a pool of this kind too, in which each is a page.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.cached: dict[PageKey, int] = {}  # The prefix cache.
        self.with_draft_kv: set[int] = set()  # The full pages for which a draft model has computed its part.
        self._keys: dict[int, PageKey] = {}
        self._ref_counts = [0] * (size + 1)
        self._free = OrderedDict.fromkeys(range(1, size + 1))  # The next to be taken comes first.

    @property
    def num_free(self) -> int:
        return len(self._free)

    def count_free(self, pages: Iterable[int]) -> int:
        return sum(page in self._free for page in pages)

    def keys_of(self, pages: Iterable[int]) -> list[PageKey]:
        """Returns the keys of those of the pages that are in the prefix cache."""
        return [self._keys[page] for page in pages if page in self._keys]

    def share(self, pages: Iterable[int]) -> None:
        """Adds a user to pages that were found in the prefix cache."""
        for page in pages:
            self._free.pop(page, None)
            self._ref_counts[page] += 1

    def take(self, count: int) -> list[int]:
        """Returns fresh pages, and evicts what they held. The caller has checked that enough are free."""
        pages = []
        for _ in range(count):
            page, _ = self._free.popitem(last=False)
            self._ref_counts[page] = 1
            pages.append(page)
        self.evict(pages)
        self.with_draft_kv.difference_update(pages)
        return pages

    def release(self, pages: Iterable[int]) -> None:
        """Of the cached pages among these, the first is evicted first. Pages with nothing cached go before them all."""
        for page in pages:
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._keys)

    def cache(self, page: int, key: PageKey) -> None:
        """A page that is computed again replaces a free one, which would be evicted before the pages that follow it."""
        if key in self.cached and self.cached[key] in self._free:
            self.evict([self.cached[key]])
        if key not in self.cached:
            self.cached[key] = page
            self._keys[page] = key

    def refresh(self, page: int) -> None:
        """Makes a cached page the last to be evicted."""
        if page in self._free:
            self._free.move_to_end(page)

    def evict(self, pages: Iterable[int]) -> None:
        """Takes pages out of the prefix cache. The free ones among them are then the next to be taken."""
        for page in pages:
            if page in self._keys:
                del self.cached[self._keys.pop(page)]
                if page in self._free:
                    self._free.move_to_end(page, last=False)
