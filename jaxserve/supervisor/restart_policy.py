"""Decides what follows an engine's death: how long to wait, whether in safe mode, and when to give up."""

from typing import NamedTuple

# Seconds before the next engine, for each death in a row. One more ends the server. Finding a request that kills
# engines takes four deaths, so there must be room for those.
PAUSES = (0.0, 0.0, 1.0, 2.0, 4.0)
STEADY_SECONDS = 60  # An engine that had no token to make ends a row of deaths by living this long.
CRASHES, CRASH_WINDOW = 3, 600  # This many crashes in service, within this many seconds, bring safe mode.
MOST_CULPRITS = 3  # With no token made between them. If every request kills engines, the fault is not theirs.


class _Loss(NamedTuple):
    time: float
    crash: bool


class RestartPolicy:
    def __init__(self, *, gpu: bool) -> None:
        self._gpu = gpu
        self._needs_safe_mode = False
        self._in_service: list[_Loss] = []
        self._culprits = 0
        self.in_a_row = 0

    def on_failed_start(self, *, crash: bool) -> None:
        """`crash` is false for an end that the engine did not bring on itself, which safe mode would not prevent."""
        self._needs_safe_mode |= crash
        self.in_a_row += 1

    def on_death(self, now: float, *, crash: bool, made_tokens: bool, lived: float) -> None:
        self._in_service.append(_Loss(now, crash))
        if made_tokens or lived >= STEADY_SECONDS:
            self.in_a_row = self._culprits = 0
        self.in_a_row += 1

    def on_graph_failure(self) -> None:
        """The next engine would capture the same CUDA graph, so one such crash is enough for safe mode."""
        self._needs_safe_mode = True

    def explain(self, deaths: int) -> None:
        """The last deaths in service were the work of one request, which is gone."""
        self._culprits += 1
        if self._culprits <= MOST_CULPRITS:
            del self._in_service[-deaths:]
            self.in_a_row = 1

    @property
    def pause(self) -> float | None:
        """None when it is time to give up."""
        return PAUSES[self.in_a_row - 1] if self.in_a_row <= len(PAUSES) else None

    @property
    def safe_mode(self) -> bool:
        times = [loss.time for loss in self._in_service if loss.crash]
        often = any(last - first <= CRASH_WINDOW for first, last in zip(times, times[CRASHES - 1 :], strict=False))
        return self._gpu and (self._needs_safe_mode or often)
