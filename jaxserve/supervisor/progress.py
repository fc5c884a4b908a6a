"""Shows and times the stages of an engine's start."""

import logging
import sys
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from jaxserve.ipc import messages

log = logging.getLogger("jaxserve")


class StartupProgress:
    """A progress bar on a terminal. Elsewhere, a log line for each stage and then one every ten seconds."""

    def __init__(self, first: str) -> None:
        self.current = first
        self.seconds: dict[str, float] = {}
        self._since = self._logged = time.monotonic()
        self._bar = Progress(
            *("{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task(first, total=None)

    def __enter__(self) -> "StartupProgress":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._end_stage()
        if not self._bar.disable:
            self._bar.stop()

    def show(self, message: messages.Progress | messages.Notice) -> None:
        if isinstance(message, messages.Notice):
            log.log(logging.WARNING if message.warning else logging.INFO, "%s", message.text)
            return
        stage, done, total = message.phase, message.done, message.total
        begins = stage != self.current
        if begins:
            self._end_stage()
            self.current = stage
            self._bar.remove_task(self._task)
            self._task = self._bar.add_task(stage, total=None)
        self._bar.update(self._task, completed=done, total=total or None)
        if self._bar.disable and (begins or time.monotonic() - self._logged > 10):
            self._logged = time.monotonic()
            log.info("%s%s", stage, f": {done} of {total}" if done else "")

    def _end_stage(self) -> None:
        now = time.monotonic()
        self.seconds[self.current] = self.seconds.get(self.current, 0) + now - self._since
        self._since = now
