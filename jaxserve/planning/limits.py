"""The limits that bound a step, and the buckets that its programs are compiled for."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

_DRAWS_WITH_DRAFTS = 64  # Past this, checking a draft costs about what making the token would.


@dataclass(frozen=True)
class Limits:
    tokens: int  # In one step.
    slots: int
    pages: int
    page_size: int
    max_length: int
    gpu: bool = False
    max_logprobs: int = 20
    drafts: int = 0  # The most for one request in one step.

    @property
    def score_chunk(self) -> int:
        """Prompt tokens whose logits exist at once."""
        return min(256 if self.gpu else 64, self.token_buckets[-1])

    @property
    def table_width(self) -> int:
        return -(-self.max_length // self.page_size)

    @cached_property
    def token_buckets(self) -> list[int]:
        return self._buckets(self.tokens)

    @cached_property
    def draw_buckets(self) -> list[int]:
        return self._buckets(self.draws)

    @property
    def draws(self) -> int:
        """The most in one step. Drafts get those that requests leave, so they cost no memory on a GPU."""
        return min(self.tokens, max(self.slots, min(self.slots * (1 + self.drafts), _DRAWS_WITH_DRAFTS)))

    def rows(self, tokens: int) -> int:
        return min(tokens, self.slots)

    def _buckets(self, most: int) -> list[int]:
        """Few rows cost what one does, since the weights must be read anyway; more rows pay for their padding.

        The least is two, because one row takes a path ten times slower on a CPU with jax 0.10.
        """
        doubling = [2**power for power in range(4, 31)]
        sizes = [8, *doubling, *(3 * size for size in doubling)] if self.gpu else [2, *doubling]
        return [*sorted(size for size in sizes if size < most), max(most, 2)]


def bucket(buckets: Sequence[int], count: int) -> int:
    return buckets[bisect_left(buckets, count)]
