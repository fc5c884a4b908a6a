"""A stage's process: `python -m check_gpu.check STAGE DEVICE SCRATCH GPU`, which only the runner starts."""

import contextlib
import dataclasses
import faulthandler
import importlib
import json
import math
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from check_gpu.report import Figure
from check_gpu.schedule import STAGES
from jaxserve_sharding import gpus


@dataclass(frozen=True)
class Check:
    """What a stage knows of its run, and how it reports."""

    device: str
    scratch: Path
    gpu_name: str | None  # From --gpu.

    @property
    def toy(self) -> bool:
        return self.device == "cpu"

    def limits_of(self, device_kind: str) -> gpus.Gpu | None:
        return gpus.GPUS[self.gpu_name] if self.gpu_name else gpus.find(device_kind)

    def record(self, name: str, figure: Figure) -> None:
        with (self.scratch / "figures.jsonl").open("a") as figures:
            print(json.dumps([name, dataclasses.asdict(figure)]), file=figures)

    def record_error(self, name: str, error: float, allowed: float) -> None:
        value = error if math.isfinite(error) else str(error)  # JSON has no NaN.
        self.record(name, Figure(value, ok=error <= allowed, beside={"allowed": allowed}))

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Records an exception as a failed figure, and lets the stage go on to its next check."""
        try:
            yield
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            self.record(name, Figure(describe(error), ok=False))


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


def _end_with_runner() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    name, device, scratch, gpu_name = sys.argv[1:]
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    threading.Thread(target=_end_with_runner, daemon=True).start()
    check = Check(device, Path(scratch), gpu_name or None)
    with check.attempt(name):
        module, function = STAGES[name].function.split(".")
        getattr(importlib.import_module(f"check_gpu.stages.{module}"), function)(check)
    os._exit(0)  # An orderly exit would wait for a device that may never answer.


if __name__ == "__main__":
    main()
