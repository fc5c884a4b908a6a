"""Shows and times the phases of an engine's start-up."""

import logging
import sys
import time

import rich.progress
from rich.console import Console

from jaxserve.ipc.messages import Notice, Progress

log = logging.getLogger("jaxserve")

_LOG_INTERVAL_SECONDS = 10


class StartupProgress:
    """Draws a progress bar on a terminal. Elsewhere it logs a line for each phase, and then one every ten seconds."""

    def __init__(self, first_phase: str, *, bar: bool = True) -> None:
        """A terminal can show one bar at a time, so an engine that may start beside others gets none."""
        self.phase_seconds: dict[str, float] = {}
        self._phase = first_phase
        self._phase_start = time.monotonic()
        self._last_log_time = self._phase_start
        self._on_terminal = bar and sys.stderr.isatty()
        self._bar = rich.progress.Progress(
            "{task.description}",
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            disable=not self._on_terminal,
        )
        self._task = self._bar.add_task(first_phase, total=None)

    def __enter__(self) -> "StartupProgress":
        if self._on_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._end_phase()
        if self._on_terminal:
            self._bar.stop()

    def show(self, message: Progress | Notice) -> None:
        if isinstance(message, Notice):
            level = logging.WARNING if message.warning else logging.INFO
            log.log(level, "%s", message.text)
            return

        is_new_phase = message.phase != self._phase
        if is_new_phase:
            self._end_phase()
            self._phase = message.phase
            self._bar.remove_task(self._task)
            self._task = self._bar.add_task(message.phase, total=None)
        self._bar.update(self._task, completed=message.done, total=message.total or None)

        if self._on_terminal:
            return
        if is_new_phase or time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            count = f": {message.done} of {message.total}" if message.done else ""
            log.info("%s%s", message.phase, count)

    def _end_phase(self) -> None:
        now = time.monotonic()
        earlier_seconds = self.phase_seconds.get(self._phase, 0)
        self.phase_seconds[self._phase] = earlier_seconds + now - self._phase_start
        self._phase_start = now
