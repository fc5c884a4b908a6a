"""Finds the request that crashes engines, without blaming one that only shared its batch.

After a crash, every request that may have been in a step is a suspect, until it has generated a few more tokens. If the
next engine crashes before all of them have, the engine after that runs the suspects in isolation, one at a time. A
restart costs far more than a few steps, so this is quicker than bisecting the batch.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

# A suspect is cleared by this many new tokens. They are more than the steps in flight, so it has then been through a
# prefill step and a decode step.
TOKENS_TO_CLEAR = 4
# A crash in isolation counts two strikes if the suspect got no token from that engine, and else one.
STRIKES_TO_BLAME = 4


@dataclass
class Suspect:
    """An engine request that may have caused the last crash."""

    id: int
    num_tokens_at_crash: int = 0
    num_crashes: int = 0  # In a row.
    strikes: int = 0


class CrashIsolation:
    """Tracks the suspects from crash to crash, and says which of them to run next."""

    def __init__(self, num_tokens_of: Callable[[int], int | None]) -> None:
        """`num_tokens_of` returns the number of a request's output tokens, or None once it has finished or moved."""
        self._num_tokens_of = num_tokens_of
        self._suspects: list[Suspect] = []
        self._queue: deque[Suspect] = deque()  # The suspects that wait to run in isolation.
        self._isolated: Suspect | None = None  # The one that runs now.

    @property
    def is_active(self) -> bool:
        """Whether suspects are being run one at a time."""
        return bool(self._queue or self._isolated)

    @property
    def has_suspects(self) -> bool:
        """Whether any request that may have caused the last crash has yet to be cleared."""
        while self._suspects and self._is_cleared(self._suspects[-1]):
            self._suspects.pop()
        return bool(self._suspects)

    def on_crash(
        self, running_ids: Iterable[int], *, from_outside: bool = False, isolate_at_once: bool = False
    ) -> Suspect | None:
        """Takes the requests that may have been in a step. Returns the one to blame, if it is now known.

        With `isolate_at_once`, the next engine does not first try all suspects together.
        """
        uncleared = {suspect.id: suspect for suspect in self._suspects if not self._is_cleared(suspect)}

        culprit = None
        isolated = self._isolated
        self._isolated = None
        if isolated and isolated.id in uncleared:
            if not from_outside:
                got_no_token = self._num_tokens_of(isolated.id) == isolated.num_tokens_at_crash
                isolated.strikes += 2 if got_no_token else 1
            if isolated.strikes >= STRIKES_TO_BLAME:
                culprit = isolated

        # An uncleared suspect stays one, even if this engine did not get as far as running it.
        self._suspects = list(uncleared.values())
        self._suspects += [Suspect(request_id) for request_id in running_ids if request_id not in uncleared]
        for suspect in self._suspects:
            suspect.num_tokens_at_crash = self._num_tokens_of(suspect.id) or 0
            suspect.num_crashes += 1

        self._queue.clear()
        if uncleared or isolate_at_once:
            # A suspect with strikes goes first, so that it has the next engine to itself.
            self._queue += sorted(self._suspects, key=lambda suspect: (-suspect.strikes, -suspect.num_crashes))
        return culprit

    def next_suspect(self) -> int | None:
        """Returns the request to send to the engine now, if the previous suspect has been cleared."""
        if self._isolated and not self._is_cleared(self._isolated):
            return None
        self._isolated = None
        while self._queue:
            suspect = self._queue.popleft()
            if self._num_tokens_of(suspect.id) is not None:
                self._isolated = suspect
                return suspect.id
        return None

    def _is_cleared(self, suspect: Suspect) -> bool:
        num_tokens = self._num_tokens_of(suspect.id)
        return num_tokens is None or num_tokens >= suspect.num_tokens_at_crash + TOKENS_TO_CLEAR
