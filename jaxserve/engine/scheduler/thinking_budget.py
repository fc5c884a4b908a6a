"""Closes a reply's reasoning when its thinking budget is spent, by masks that allow only the closing tokens."""

from collections.abc import Sequence

from jaxserve.ipc.messages import ThinkingBudget
from jaxserve_sharding.padding import ceil_div

_MAX_CHARACTER_BYTES = 4


class BudgetState:
    """One request's place in its budget. It follows from the tokens alone, so preemption and recovery need no code."""

    def __init__(self, budget: ThinkingBudget, num_prompt_tokens: int, pieces: Sequence[bytes]) -> None:
        self._budget = budget
        self._pieces = pieces
        self._start = budget.start.encode()
        self._end = budget.end.encode()
        self._first_position = num_prompt_tokens + budget.max_tokens  # No token before this one can be forced.
        self._num_read = num_prompt_tokens
        self._tail = b""  # Before the reasoning, all of the reply. Within it, enough to find the closing tag.
        self._is_open = not budget.start
        self._num_spent = 0
        self._forced_from: int | None = None
        self._done = False

    def may_force(self, position: int) -> bool:
        """Says whether the token at this position could be forced. Until then, the request needs no masks."""
        return not self._done and position >= self._first_position

    def mask(self, tokens: list[int]) -> bytes | None:
        """Returns a mask for the token that must follow `tokens`, or None if the model is free to choose."""
        while not self._done and self._forced_from is None:
            if self._is_open and self._must_close():
                self._forced_from = self._num_read
            elif self._num_read == len(tokens):
                return None
            else:
                self._read(tokens[self._num_read])
        if self._forced_from is None or len(tokens) - self._forced_from >= len(self._budget.closing_ids):
            self._done = True
            return None

        token = self._budget.closing_ids[len(tokens) - self._forced_from]
        mask = bytearray(4 * ceil_div(len(self._pieces), 32))
        mask[token // 8] = 1 << (token % 8)
        return bytes(mask)

    def _must_close(self) -> bool:
        """A character that has been begun is finished first."""
        num_over = self._num_spent - self._budget.max_tokens
        if num_over < 0:
            return False
        is_within_character = self._tail.decode(errors="replace").endswith("\ufffd")
        return not is_within_character or num_over >= _MAX_CHARACTER_BYTES - 1

    def _read(self, token: int) -> None:
        self._num_read += 1
        self._tail += self._pieces[token]
        if self._is_open:
            self._num_spent += 1
        else:
            self._tail = self._tail.lstrip()
            self._is_open = self._tail.startswith(self._start)
            if not self._is_open:
                self._done = not self._start.startswith(self._tail)
                return
        self._done = self._end in self._tail
        self._tail = self._tail[-len(self._end) :]
