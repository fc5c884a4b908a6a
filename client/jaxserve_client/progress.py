"""Shows how far a list of prompts or a batch job has come."""

import asyncio
import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from datetime import timedelta

log = logging.getLogger("jaxserve")

_REDRAW_SECONDS = 0.2
_LOG_SECONDS = 10
_BAR_WIDTH = 16


class ProgressMeter:
    """Draws a bar if standard error is a terminal. Otherwise it logs a line every ten seconds."""

    def __init__(self, total: int, num_done: int = 0) -> None:
        self.num_done = num_done
        self._total = total
        self._num_done_before = num_done
        self._start_time = time.monotonic()
        self._line_length = 0
        self._timer: asyncio.TimerHandle

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Shows `num_done` for the length of the block, from a timer of the running event loop."""
        self._start_time = time.monotonic()
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        if on_terminal:
            self._draw_repeatedly()
        else:
            self._timer = asyncio.get_running_loop().call_later(_LOG_SECONDS, self._log_repeatedly)
        try:
            yield
        finally:
            self._timer.cancel()
            if on_terminal:
                self._draw(end="\n")

    def _draw_repeatedly(self) -> None:
        self._draw(end="\r")  # A log line then overwrites the bar, and is not appended to it.
        self._timer = asyncio.get_running_loop().call_later(_REDRAW_SECONDS, self._draw_repeatedly)

    def _log_repeatedly(self) -> None:
        log.info("progress: %s", self._describe())
        self._timer = asyncio.get_running_loop().call_later(_LOG_SECONDS, self._log_repeatedly)

    def _draw(self, end: str) -> None:
        filled = "#" * (_BAR_WIDTH * self.num_done // self._total)
        line = f"[{filled:<{_BAR_WIDTH}}] {self._describe()}".ljust(self._line_length)
        self._line_length = len(line)
        with contextlib.suppress(OSError):  # A terminal that has gone must not fail the work.
            print(line, end=end, file=sys.stderr, flush=True)

    def _describe(self) -> str:
        seconds = time.monotonic() - self._start_time
        text = f"{self.num_done}/{self._total} in {timedelta(seconds=round(seconds))}"
        num_new = self.num_done - self._num_done_before
        if not num_new or self.num_done == self._total:
            return text
        seconds_left = (self._total - self.num_done) * seconds / num_new
        return f"{text}, {timedelta(seconds=round(seconds_left))} left"
