"""A step as the scheduler writes it, and the limits and buckets that bound it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import msgspec

from jaxserve.messages import Add, Score

LAST_SAMPLED = -1  # In place of a token that is still on the device: the one that the row's slot sampled last.
NO_DRAFT = -1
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


class Admission(NamedTuple):
    slot: int
    pages: list[int]
    order: Add
    output: list[int]
    adapter_slot: int = 0  # Counted from 1.


class Draw(msgspec.Struct, array_like=True, gc=False):
    """A token to sample, from the hidden state at `place` among the step's tokens."""

    request_id: int
    slot: int
    place: int
    position: int  # That the new token will have in its sequence.
    logprobs: int | None
    draft: int = NO_DRAFT  # The token at `place`, if it is a guess. Then this counts only if the draw before gave it.


class Probe(NamedTuple):
    """A prompt token to score, by the hidden state at `place`, which is that of the token before it."""

    request_id: int
    place: int
    token: int
    logprobs: int


class Masks(msgspec.Struct, array_like=True):
    """For the draws that follow a grammar: a bit for each token that they may give."""

    draws: list[int]  # By their place among the step's.
    bits: list[bytes]


class Outcome(NamedTuple):
    """What the device made of a step."""

    tokens: list[int]  # One for each draw.
    scores: list[Score | None]  # One for each draw.
    prompt_scores: list[Score]  # One for each probe.
    finite: bool = True  # If not, some of the KV that the step wrote may be NaN.


@dataclass(slots=True)
class Step:
    installs: list[tuple[int, str]] = field(default_factory=list)  # Adapters' slots, and their keys.
    admissions: list[Admission] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # Of all rows, end to end.
    # For each row in turn: its slot, its count of tokens, its length and its last page. A running request grows by at
    # most one page a step, so that page is all that its slot may lack.
    rows: list[int] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    published: list[int] = field(default_factory=list)  # Pages that the prefix cache took on trust.
    drafted: dict[int, int] = field(default_factory=dict)  # Requests, and their counts of drafts.
    guided: list[int] = field(default_factory=list)  # The place in `draws` of each request that has a grammar.
