"""Compiles a stage's programs, or loads them from the compile cache."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from jax.stages import Compiled

from jaxserve.engine.runner.programs import Programs
from jaxserve.planning.limits import bucket


class Executables:
    """An executable refuses any shape that it was not compiled for, so a step can never start a compile.

    Even from the cache, a bucket takes about a second to trace and load. So an engine that streams are waiting for can
    begin with one bucket of each program, large enough for every slot, and load the others while it serves.
    """

    def __init__(self, programs: Programs, progress: Callable[[int, int], None], *, all_buckets: bool = True) -> None:
        self._programs = programs
        limits = programs.limits
        token_buckets = limits.token_buckets
        sample_buckets = limits.sample_buckets if programs.stage.last else []
        if not all_buckets:
            token_buckets = [bucket(token_buckets, limits.max_rows(limits.max_num_batched_tokens))]
            sample_buckets = sample_buckets[-1:]
        lowerings = {"add_requests": programs.lower_add_requests}
        if programs.lora_indices:
            lowerings["load_lora"] = programs.lower_load_lora
        if programs.stage.last:
            lowerings["set_penalties"] = programs.lower_set_penalties
            lowerings["prompt_logprobs"] = programs.lower_prompt_logprobs

        # Tracing holds the GIL and XLA does not, so each program compiles while the next ones are traced.
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
            forward = {size: threads.submit(programs.lower_forward(size).compile) for size in reversed(token_buckets)}
            sample = {size: threads.submit(programs.lower_sample(size).compile) for size in sample_buckets}
            unbucketed = {name: threads.submit(lower().compile) for name, lower in lowerings.items()}
            jobs = [*forward.values(), *sample.values(), *unbucketed.values()]
            for num_done, job in enumerate(jobs, 1):
                job.result()
                progress(num_done, len(jobs))

        # These two are by bucket, smallest first. Another thread may add to them, so each is replaced and not changed.
        self._forward = {size: forward[size].result() for size in token_buckets}
        self.sample = {size: sample[size].result() for size in sample_buckets}
        self.unbucketed = {name: job.result() for name, job in unbucketed.items()}
        self.loading: Future[None] | None = None

    @property
    def forward(self) -> dict[int, Compiled]:
        """The forward programs that are loaded so far. If the others failed to load, this raises the reason."""
        if self.loading and self.loading.done():
            self.loading.result()
        return self._forward

    def load_other_buckets(self) -> None:
        """Starts to load them in the background."""
        self.loading = ThreadPoolExecutor(1).submit(self._load_other_buckets)

    def _load_other_buckets(self) -> None:
        """The smallest comes first, for a lone stream, and then the largest, for prompts."""
        programs = self._programs
        sizes = programs.limits.token_buckets
        for size in (sizes[0], sizes[-1], *sizes):
            if size not in self._forward:
                self._forward = _with_bucket(self._forward, size, programs.lower_forward(size).compile())
        if not programs.stage.last:
            return
        for size in programs.limits.sample_buckets:
            if size not in self.sample:
                self.sample = _with_bucket(self.sample, size, programs.lower_sample(size).compile())


def _with_bucket(executables: dict[int, Compiled], size: int, executable: Compiled) -> dict[int, Compiled]:
    return dict(sorted((executables | {size: executable}).items()))
