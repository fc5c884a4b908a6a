"""A step as the scheduler writes it, and as the int32 arrays that carry it to the device.

Each `pack` stands beside the `unpack` that a compiled program applies to it. Shapes come from a few buckets, and
padding points at a spare slot and a spare page.
"""

import struct
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxserve.messages import Sampling

LAST_SAMPLED = -1  # In place of a token that is still on the device: the one that the row's slot sampled last.
ADMISSIONS = 8  # Slots rebuilt by one call.

_SAMPLING = struct.Struct("<fffiq")  # temperature, top_p, min_p, top_k, seed
SAMPLING_WORDS = _SAMPLING.size // 4


@dataclass(frozen=True)
class Limits:
    tokens: int  # In one step.
    slots: int
    pages: int
    page_size: int
    max_length: int
    gpu: bool = False

    @property
    def table_width(self) -> int:
        return -(-self.max_length // self.page_size)

    @cached_property
    def token_buckets(self) -> list[int]:
        return self._buckets(self.tokens)

    @cached_property
    def draw_buckets(self) -> list[int]:
        return self._buckets(self.rows(self.tokens))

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
    sampling: Sampling


class Draw(NamedTuple):
    """A token to sample, from the hidden state at `place` among the step's tokens."""

    request_id: int
    slot: int
    place: int
    position: int  # That the new token will have in its sequence.


@dataclass(slots=True)
class Step:
    admissions: list[Admission] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # Of all rows, end to end.
    rows: list[tuple[int, int, int, int]] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)

    def add_row(self, slot: int, tokens: list[int], length: int, last_page: int) -> None:
        """A running request grows by at most one page a step, so its last page is all that its slot may lack."""
        self.tokens += tokens
        self.rows.append((slot, len(tokens), length, last_page))

    def add_draw(self, request_id: int) -> None:
        """Asks for the token that follows the last row."""
        slot, _, length, _ = self.rows[-1]
        self.draws.append(Draw(request_id, slot, len(self.tokens) - 1, length))


def _table(lines: Sequence[Sequence[int]], shape: tuple[int, int], limits: Limits) -> np.ndarray:
    """Lines that each start with a slot, padded with lines for the spare one."""
    table = np.zeros(shape, np.int32)
    table[:, 0] = limits.slots
    if lines:
        table[: len(lines)] = lines
    return table


def pack_forward(step: Step, tokens: int, limits: Limits) -> np.ndarray:
    padded = np.zeros(tokens, np.int32)
    padded[: len(step.tokens)] = step.tokens
    return np.concatenate([padded, _table(step.rows, (limits.rows(tokens), 4), limits).ravel()])


def unpack_forward(packed: Any, tokens: int) -> tuple[Any, ...]:
    """Tokens; then for each row its slot, its count of tokens, its length and its last page."""
    return packed[:tokens], *packed[tokens:].reshape(-1, 4).T


def pack_draws(draws: Sequence[Draw], size: int, limits: Limits) -> np.ndarray:
    return _table([draw[1:] for draw in draws], (size, 3), limits)


def unpack_draws(packed: Any) -> tuple[Any, ...]:
    """For each draw its slot, its place and its position."""
    return tuple(packed.T)


def pack_admissions(admissions: Sequence[Admission], limits: Limits) -> np.ndarray:
    table = _table([], (ADMISSIONS, 1 + SAMPLING_WORDS + limits.table_width), limits)
    for line, (slot, pages, sampling) in zip(table, admissions, strict=False):
        words = _SAMPLING.pack(sampling.temperature, sampling.top_p, sampling.min_p, sampling.top_k, sampling.seed)
        line[: 1 + SAMPLING_WORDS + len(pages)] = [slot, *np.frombuffer(words, np.int32), *pages]
    return table


def unpack_admissions(packed: Any) -> tuple[Any, ...]:
    """For each admission its slot, its sampling words and its line of the page table."""
    return packed[:, 0], packed[:, 1 : 1 + SAMPLING_WORDS], packed[:, 1 + SAMPLING_WORDS :]


def unpack_sampling(words: Any) -> tuple[Any, ...]:
    """For each row its temperature, top_p, min_p and top_k, and its seed as two words."""
    return *words[:, :3].view(np.float32).T, words[:, 3], words[:, 4:].view(np.uint32)
