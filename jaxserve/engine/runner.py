"""Holds the device's arrays and launches steps on them. No method waits for the device."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from jaxserve.engine import batch
from jaxserve.engine.batch import Step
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
            admit = threads.submit(programs.lower_admit().compile)
            jobs = [*forward.values(), *sample.values(), admit]
            for done, job in enumerate(jobs, 1):
                job.result()
                progress(done, len(jobs))
        self._forward = {size: job.result() for size, job in forward.items()}
        self._sample = {size: job.result() for size, job in sample.items()}
        self._admit = admit.result()
        # The pools come last, because a GPU's compiler borrows memory to time its candidates.
        self._memory, self._slots = jax.tree.map(_zeros, (programs.memory, programs.slots))
        self._warm_up()

    def forward(self, step: Step) -> jax.Array:
        """Returns an array that is ready when the pass has run."""
        for start in range(0, len(step.admissions), batch.ADMISSIONS):
            packed = batch.pack_admissions(step.admissions[start : start + batch.ADMISSIONS], self._limits)
            self._slots = self._admit(self._slots, packed)
        return self._run_forward(step, batch.bucket(self._limits.token_buckets, len(step.tokens)))

    def sample(self, step: Step) -> jax.Array:
        """Returns a token for each of the step's draws, then padding."""
        return self._run_sample(step, batch.bucket(self._limits.draw_buckets, len(step.draws)))

    def _run_forward(self, step: Step, size: int) -> jax.Array:
        packed = batch.pack_forward(step, size, self._limits)
        done: jax.Array
        self._memory, self._slots, done = self._forward[size](self._weights, self._memory, self._slots, packed)
        return done

    def _run_sample(self, step: Step, size: int) -> jax.Array:
        packed = batch.pack_draws(step.draws, size, self._limits)
        tokens: jax.Array
        self._slots, tokens = self._sample[size](self._weights, self._memory.hidden, self._slots, packed)
        tokens.copy_to_host_async()
        return tokens

    def _warm_up(self) -> None:
        """On a GPU a program's first run loads its kernels, and may not fit. On a CPU the big ones only take long."""
        count = None if self._limits.gpu else 1
        self._slots = self._admit(self._slots, batch.pack_admissions([], self._limits))
        for size in self._limits.token_buckets[:count]:
            self._run_forward(Step(), size).block_until_ready()
        for size in self._limits.draw_buckets[:count]:
            self._run_sample(Step(), size).block_until_ready()


@functools.partial(jax.jit, static_argnums=0)
def _zeros(like: Any) -> Any:
    """Compiled, so that each device fills its own shard: otherwise the first makes a spare one to copy from."""
    return jax.lax.with_sharding_constraint(jnp.zeros(like.shape, like.dtype), like.sharding)
