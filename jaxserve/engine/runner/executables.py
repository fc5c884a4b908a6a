"""Loads a stage's programs from the program cache, and compiles those that it lacks."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from jax.stages import Compiled

from jaxserve.engine.runner.program_cache import ProgramCache
from jaxserve.engine.runner.programs.lowering import ProgramName
from jaxserve.engine.runner.programs.stage import Programs, temp_bytes

_MAX_THREADS = 8  # Each compile takes host memory.


class Executables(NamedTuple):
    """An executable refuses any shape that it was not compiled for, so a step can never start a compile."""

    forward: dict[int, Compiled]  # By bucket.
    sample: dict[int, Compiled]
    pool: dict[int, Compiled]
    fill: dict[int, Compiled]  # These two are a drafter's.
    draft: dict[int, Compiled]
    unbucketed: dict[str, Compiled]
    copies: dict[ProgramName, Compiled]  # To and from the host cache.


class ExecutableLoader:
    """It starts to load the cached programs at once, so that the caller can read the weights meanwhile."""

    def __init__(self, programs: Programs, cache: ProgramCache) -> None:
        self._programs = programs
        self._cache = cache
        self._threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))
        self._loads = {name: self._threads.submit(cache.load, programs, name) for name in programs.names()}

    def finish(self, progress: Callable[[int, int], None]) -> Executables:
        """Compiles the rest. Tracing holds the GIL and XLA does not, so each compiles while the next are traced."""
        jobs: dict[ProgramName, Future[Compiled | None]] = dict(self._loads)
        for name, load in self._loads.items():
            if load.result() is None:
                jobs[name] = self._threads.submit(self._cache.compile, self._programs, name, self._programs.lower(name))

        executables = Executables({}, {}, {}, {}, {}, {}, {})
        for num_done, (name, job) in enumerate(jobs.items(), 1):
            executable = job.result()
            assert executable
            if self._programs.copies and name in self._programs.copies.lowerings:
                executables.copies[name] = executable
            elif name.bucket:
                getattr(executables, name.kind)[name.bucket] = executable
            else:
                executables.unbucketed[name.kind] = executable
            progress(num_done, len(jobs))
        self._threads.shutdown()
        return executables


def measure_temp_bytes(programs: Programs, cache: ProgramCache) -> int:
    """Returns the temporary memory of the largest programs, by compiling them unless an earlier start has."""
    num_bytes = cache.load_temp_bytes(programs)
    if num_bytes is None:
        with ThreadPoolExecutor() as threads:
            jobs = [threads.submit(programs.lower(name).compile) for name in programs.largest_names()]
        num_bytes = temp_bytes(job.result() for job in jobs)
        cache.store_temp_bytes(programs, num_bytes)
    return num_bytes
