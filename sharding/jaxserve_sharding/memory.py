"""Sizes the KV pool from what the weights and the step leave of a device's memory."""

from dataclasses import dataclass

GIB = 2**30


def format_bytes(count: int) -> str:
    return f"{count / GIB:.1f} GiB" if abs(count) >= GIB else f"{count / 2**20:.1f} MiB"


@dataclass(frozen=True)
class Budget:
    """Bytes on one device."""

    usable: int
    weights: int
    working: int
    page: int  # One page, across all layers of its stage.

    @property
    def room(self) -> int:
        """The pages that fit beside the spare one."""
        return max((self.usable - self.weights - self.working) // self.page - 1, 0)


class DoesNotFit(Exception):
    def __init__(self, problem: str, longest: int) -> None:
        super().__init__(problem)
        self.longest = longest  # The most tokens that would fit; it may be none.


@dataclass(frozen=True)
class Pool:
    pages: int  # That requests can use. The pool holds one more, for the writes of padding.
    max_length: int


def plan_pool(
    budget: Budget, *, page_size: int, length: int, may_shorten: bool, pages: int | None = None, cap: int | None = None
) -> Pool:
    """A pool that holds at least one request of `length` tokens, or with `may_shorten`, of as many as fit.

    It has exactly `pages` if that is given. Otherwise it takes what memory is left, up to `cap` pages; the cap gives
    way to a length that may not be shortened.
    """
    room = budget.room
    least = 1 if may_shorten else -(-length // page_size)
    needed = max(least, pages or 0)
    if needed > room:
        purpose = f"{pages} pages of KV" if needed == pages else f"one {least * page_size}-token request"
        working = f", {format_bytes(budget.working)} to work in" if budget.working else ""
        raise DoesNotFit(
            f"the model needs {format_bytes(budget.weights)} a device for weights{working} and "
            f"{format_bytes(needed * budget.page)} for {purpose}; {format_bytes(budget.usable)} is usable",
            room * page_size,
        )
    if pages is None:
        pages = room if cap is None else min(room, max(cap, least))
    elif pages < least:
        problem = f"the KV pool was set to {pages * page_size} tokens, too few for one request of {length}"
        raise DoesNotFit(problem, pages * page_size)
    return Pool(pages, min(length, pages * page_size))
