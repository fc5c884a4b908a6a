"""Compiles a stage's programs, or loads them from the compile cache."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from jax.stages import Compiled

from jaxserve.engine.runner.programs import Programs
from jaxserve.planning.limits import bucket


class Executables:
    """They refuse a shape that they were not compiled for, so a step cannot compile.

    Even from the cache, a bucket takes about a second to trace and load. So an engine that streams are waiting for can
    begin with one bucket of each program, large enough for every slot, and load the others while it serves.
    """

    def __init__(self, programs: Programs, progress: Callable[[int, int], None], *, all_buckets: bool = True) -> None:
        self._programs, limits = programs, programs.limits
        tokens = limits.token_buckets if all_buckets else [bucket(limits.token_buckets, limits.rows(limits.tokens))]
        draws = limits.draw_buckets if all_buckets else limits.draw_buckets[-1:]
        lowerings = {"admit": programs.lower_admit} | ({"install": programs.lower_install} if programs.adapted else {})
        if programs.stage.last:
            lowerings |= {"recall": programs.lower_recall, "score": programs.lower_score}
        else:
            draws = []
        # Tracing holds the GIL and XLA does not, so each program compiles while the next ones are traced.
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
            forward = {size: threads.submit(programs.lower_forward(size).compile) for size in reversed(tokens)}
            sample = {size: threads.submit(programs.lower_sample(size).compile) for size in draws}
            single = {name: threads.submit(lower().compile) for name, lower in lowerings.items()}
            jobs = [*forward.values(), *sample.values(), *single.values()]
            for done, job in enumerate(jobs, 1):
                job.result()
                progress(done, len(jobs))
        # By bucket, smallest first. Each is replaced and never changed, since another thread may be adding to it.
        self._forward = {size: forward[size].result() for size in tokens}
        self.sample = {size: sample[size].result() for size in draws}
        self.single = {name: job.result() for name, job in single.items()}
        self.rest: Future[None] | None = None

    @property
    def forward(self) -> dict[int, Compiled]:
        """Those that are loaded by now. Raises what kept the others from loading."""
        if self.rest and self.rest.done():
            self.rest.result()
        return self._forward

    def load_rest(self) -> None:
        self.rest = ThreadPoolExecutor(1).submit(self._load_rest)

    def _load_rest(self) -> None:
        """The smallest comes first, for a lone stream, and then the largest, for prompts."""
        programs, sizes = self._programs, self._programs.limits.token_buckets
        for size in (sizes[0], sizes[-1], *sizes):
            if size not in self._forward:
                self._forward = _with(self._forward, size, programs.lower_forward(size).compile())
        for size in programs.limits.draw_buckets if programs.stage.last else ():
            if size not in self.sample:
                self.sample = _with(self.sample, size, programs.lower_sample(size).compile())


def _with(programs: dict[int, Compiled], size: int, program: Compiled) -> dict[int, Compiled]:
    return dict(sorted((programs | {size: program}).items()))
