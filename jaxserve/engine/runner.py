"""Holds the device's arrays and launches steps on them."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.engine import packing
from jaxserve.engine.batch import Outcome, Probe, Step, bucket
from jaxserve.engine.programs import Programs


class Runner:
    """Runs compiled programs only, which refuse a shape that they were not compiled for: serving cannot compile."""

    def __init__(self, programs: Programs, weights: list[jax.Array], progress: Callable[[int, int], None]) -> None:
        self._limits, self._weights = programs.limits, weights
        tokens, draws = self._limits.token_buckets, self._limits.draw_buckets
        # Tracing holds the GIL and XLA does not, so each program compiles while the next ones are traced.
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
            forward = {size: threads.submit(programs.lower_forward(size).compile) for size in reversed(tokens)}
            sample = {size: threads.submit(programs.lower_sample(size).compile) for size in draws}
            lowerings = programs.lower_admit, programs.lower_recall, programs.lower_score
            single = [threads.submit(lower().compile) for lower in lowerings]
            jobs = [*forward.values(), *sample.values(), *single]
            for done, job in enumerate(jobs, 1):
                job.result()
                progress(done, len(jobs))
        self._forward = {size: job.result() for size, job in forward.items()}
        self._sample = {size: job.result() for size, job in sample.items()}
        self._admit, self._set_recall, self._score = (job.result() for job in single)
        # The pools come last, because a GPU's compiler borrows memory to time its candidates.
        self._memory, self._slots, self._recall = jax.tree.map(
            _zeros, (programs.memory, programs.slots, programs.recall)
        )
        self._warm_up()

    def forward(self, step: Step) -> None:
        for start in range(0, len(step.admissions), packing.ADMISSIONS):
            packed = packing.pack_admissions(step.admissions[start : start + packing.ADMISSIONS], self._limits)
            [self._slots] = self._admit(self._slots, packed)
        for admission in step.admissions:
            if admission.order.sampling.adjusts:
                lines = packing.pack_history(admission, self._recall.history.shape[1])
                [self._recall] = self._set_recall(self._recall, np.int32(admission.slot), lines)
        self._run_forward(step, bucket(self._limits.token_buckets, len(step.tokens)))

    def sample(self, step: Step) -> Callable[[], Outcome]:
        """Follows the step's `forward`. Returns the function that waits for the step's end."""
        passed, chunk = self._passed, self._limits.score_chunk
        drawn = self._run_sample(step, bucket(self._limits.draw_buckets, len(step.draws))) if step.draws else None
        probed = [self._run_score(step.probes[start : start + chunk]) for start in range(0, len(step.probes), chunk)]

        def collect() -> Outcome:
            passed.block_until_ready()
            return packing.unpack_outcome(
                step, drawn if drawn is None else np.asarray(drawn), [*map(np.asarray, probed)]
            )

        return collect

    def _run_forward(self, step: Step, size: int) -> None:
        packed = packing.pack_forward(step, size, self._limits)
        self._memory, self._slots, self._passed = self._forward[size](self._weights, self._memory, self._slots, packed)

    def _run_sample(self, step: Step, size: int) -> jax.Array:
        arguments = self._weights, self._memory.hidden, self._slots, self._recall
        self._slots, self._recall, drawn = self._sample[size](
            *arguments, packing.pack_draws(step.draws, size, self._limits)
        )
        drawn.copy_to_host_async()
        return drawn

    def _run_score(self, probes: list[Probe]) -> jax.Array:
        return self._score(self._weights, self._memory.hidden, packing.pack_probes(probes, self._limits))[0]

    def _warm_up(self) -> None:
        """On a GPU a program's first run loads its kernels, and may not fit. On a CPU the big ones only take long."""
        count = None if self._limits.gpu else 1
        for size in self._limits.token_buckets[:count]:
            self._run_forward(Step(), size)
        for size in self._limits.draw_buckets[:count]:
            self._run_sample(Step(), size).block_until_ready()
        if self._limits.gpu:
            self._run_score([]).block_until_ready()


@functools.partial(jax.jit, static_argnums=0)
def _zeros(like: Any) -> Any:
    """Compiled, so that each device fills its own shard: otherwise the first makes a spare one to copy from."""
    return jax.lax.with_sharding_constraint(jnp.zeros(like.shape, like.dtype), like.sharding)
