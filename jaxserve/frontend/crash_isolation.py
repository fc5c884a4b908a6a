"""Finds a request that kills engines, without blaming one that only happened to be there.

After a death, every stream that may have been in a step is a suspect until it gets past where it stood. If the next
engine dies before they all have, the one after it holds a trial: it takes the suspects one at a time. A restart costs
far more than a few steps, so this is quicker than halving the batch.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

CLEARING_TOKENS = 4  # More than the steps in flight, so that a stream has been through a prefill and a decode step.
GUILTY = 4  # Strikes. A death on trial is two if the stream got no token from that engine, and else one.


@dataclass
class Suspect:
    id: int
    mark: int = 0  # Its count of tokens at the last death.
    deaths: int = 0  # In a row.
    strikes: int = 0


class CrashIsolation:
    def __init__(self, tokens_of: Callable[[int], int | None]) -> None:
        """`tokens_of` gives a stream's count of tokens, or None once it has ended."""
        self._tokens_of = tokens_of
        self._suspects: list[Suspect] = []
        self._line: deque[Suspect] = deque()
        self._on_trial: Suspect | None = None

    @property
    def in_trial(self) -> bool:
        return bool(self._line or self._on_trial)

    def on_death(self, running: Iterable[int], *, from_outside: bool = False) -> Suspect | None:
        """Takes the streams that may have been in a step. Returns the one to blame, if it has now been found."""
        held = {suspect.id: suspect for suspect in self._suspects if not self._cleared(suspect)}
        tried, self._on_trial = self._on_trial, None
        if tried and tried.id in held and not from_outside:
            tried.strikes += 2 if self._tokens_of(tried.id) == tried.mark else 1
        # One that has not been cleared stays a suspect, even if this engine did not get as far as running it.
        suspected = dict.fromkeys([*held, *running])
        self._suspects = [held.get(stream_id) or Suspect(stream_id) for stream_id in suspected]
        for suspect in self._suspects:
            suspect.mark, suspect.deaths = self._tokens_of(suspect.id) or 0, suspect.deaths + 1
        # One with a strike goes first, so its next trial has the engine to itself.
        self._line = deque(sorted(self._suspects, key=lambda each: (-each.strikes, -each.deaths)) if held else ())
        return tried if tried and tried.id in held and tried.strikes >= GUILTY else None

    def call_next(self) -> int | None:
        """The stream to send to the engine now, if the one on trial has been cleared."""
        if self._on_trial and not self._cleared(self._on_trial):
            return None
        while self._line and self._tokens_of(self._line[0].id) is None:
            self._line.popleft()
        self._on_trial = self._line.popleft() if self._line else None
        return self._on_trial.id if self._on_trial else None

    def _cleared(self, suspect: Suspect) -> bool:
        tokens = self._tokens_of(suspect.id)
        return tokens is None or tokens >= suspect.mark + CLEARING_TOKENS
