"""Runs one stage in a process of its own, records its figures as they come, and ends all that it started."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO

from check_gpu.report import Figure, Report, StageResult
from check_gpu.schedule import CheckStage
from jaxserve.config.settings import Config
from jaxserve.supervisor.environment import INTERPRETER_ENVIRONMENT, engine_environment

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.1
_TEARDOWN_SECONDS = 10  # A killed process holds its GPU's memory until the driver has cleaned up.
_LOG_LINES_SHOWN = 15


class StageRunner:
    def __init__(self, report: Report, log: Path, device: str, gpu: str | None) -> None:
        self._report = report
        self._log = log
        self._device = device
        self._gpu = gpu
        # A stage's orphans, such as a server's engine, become children of this process, which can then wait for them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))

    def run(self, stage: CheckStage, time_limit: float) -> StageResult:
        result = StageResult(stage.name, self._device)
        self._report.update(result)
        print(result.heading())
        with self._log.open("a") as log, tempfile.TemporaryDirectory() as scratch:
            print(f"\n== {stage.name}", file=log, flush=True)
            log_start = log.tell()
            figures_path = Path(scratch, "figures.jsonl")
            figures_path.touch()
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "check_gpu.check", stage.name, self._device, scratch, self._gpu or ""],
                env=self._environment(stage),
                stdin=subprocess.PIPE,  # The stage ends itself when this closes, even if this process is killed.
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                with figures_path.open("rb") as figures:
                    result.error = self._follow(process, figures, result, time_limit)
            finally:
                _end_with_descendants(process)
        result.ok = result.error is None
        self._report.update(result)
        print(f"\n{result.verdict()}\n")
        if not result.ok:
            self._show_log(log_start)
        return result

    def _environment(self, stage: CheckStage) -> dict[str, str]:
        """Returns a real engine's environment, so that all stages share its compile cache."""
        environment = engine_environment(Config(device=self._device, tensor_parallel_size=stage.devices))
        return environment | (INTERPRETER_ENVIRONMENT if self._device == "cpu" else {})

    def _follow(
        self, process: subprocess.Popen[bytes], figures: IO[bytes], result: StageResult, time_limit: float
    ) -> str | None:
        """Returns why the stage failed, if it did."""
        began = time.monotonic()
        while True:
            status = process.poll()
            result.seconds = round(time.monotonic() - began, 1)
            self._take_figures(figures, result)
            if status is not None:
                break
            if result.seconds > time_limit:
                process.send_signal(signal.SIGUSR1)  # It writes its stack to the log, if it can.
                time.sleep(0.5)
                return f"it passed its time limit of {time_limit:g} s"
            time.sleep(_POLL_SECONDS)

        if status < 0:
            return f"it was killed by signal {-status} ({signal.strsignal(-status)})"
        if status:
            return f"it exited with status {status}"
        if failed := [name for name, figure in result.figures.items() if not figure.ok]:
            return f"{len(failed)} of its checks failed, first {failed[0]}"
        return None if result.figures else "it gave no figures"

    def _take_figures(self, figures: IO[bytes], result: StageResult) -> None:
        while line := figures.readline():
            if not line.endswith(b"\n"):  # The rest is still to be written.
                figures.seek(-len(line), os.SEEK_CUR)
                return
            name, fields = json.loads(line)
            result.figures[name] = Figure(**fields)
            self._report.update(result)
            print(result.figures[name].row(name))

    def _show_log(self, start: int) -> None:
        with self._log.open("rb") as log:
            log.seek(start)
            lines = log.read().decode(errors="replace").splitlines()
        print("".join(f"    {line[:200]}\n" for line in lines[-_LOG_LINES_SHOWN:]))


def _end_with_descendants(process: subprocess.Popen[bytes]) -> None:
    """Kills a stage's process group, and waits for all that it started.

    Engines are in sessions of their own, but the kernel ends each with its server. The wait has a limit, because a
    process that is stuck in a GPU's driver can outlast SIGKILL.
    """
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    deadline = time.monotonic() + _TEARDOWN_SECONDS
    with contextlib.suppress(subprocess.TimeoutExpired, ChildProcessError):  # The second means that none is left.
        process.wait(_TEARDOWN_SECONDS)
        while time.monotonic() < deadline:
            ended, _ = os.waitpid(-1, os.WNOHANG)
            if not ended:
                time.sleep(_POLL_SECONDS)
