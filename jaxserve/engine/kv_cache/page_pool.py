"""Keeps the books of the KV pool: who uses each page, and which pages hold a prefix worth finding again."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def root_key(salt: str, adapter: str) -> bytes:
    """What comes before a request's first page. By another hash than the pages', so that no salt can imitate one."""
    return hashlib.blake2s(f"{adapter}:{salt}".encode()).digest()


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and all before it. A collision would leak one user's KV to another."""
    return hashlib.sha256(previous + array("i", tokens).tobytes()).digest()


class PagePool:
    """Pages count from 1, because page 0 is the spare. A free page keeps its contents until it is taken again."""

    def __init__(self, pages: int) -> None:
        self.size = pages
        self._users = [0] * (pages + 1)
        self._free = OrderedDict.fromkeys(range(1, pages + 1))  # The next to be taken comes first.
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return self.size - len(self._free)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        pages = []
        for key in keys:
            if key not in self._pages:
                break
            pages.append(self._pages[key])
        return pages

    def shortfall(self, count: int, shared: Sequence[int], *, leaving: int) -> int:
        """How many more pages would have to be free for `take` to succeed, if that is above 0."""
        return count + sum(page in self._free for page in shared) + leaving - len(self._free)

    def take(self, count: int, *, shared: Sequence[int] = (), leaving: int = 0) -> list[int] | None:
        """The `shared` pages and `count` fresh ones, or None if that would not leave `leaving` pages free."""
        if self.shortfall(count, shared, leaving=leaving) > 0:
            return None
        for page in shared:
            self._free.pop(page, None)
        fresh = [self._free.popitem(last=False)[0] for _ in range(count)]
        self.forget(fresh)
        pages = [*shared, *fresh]
        for page in pages:
            self._users[page] += 1
        return pages

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # A prefix's end is of no use without its start, so the end is reused first.
            self._users[page] -= 1
            if not self._users[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._keys)

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def forget(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page in self._keys:
                del self._pages[self._keys.pop(page)]
