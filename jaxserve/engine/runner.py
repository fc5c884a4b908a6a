"""Holds the device's arrays and launches steps on them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from jaxserve.engine import packing
from jaxserve.engine.batch import Limits, Outcome, Probe, Step, bucket
from jaxserve.engine.executables import Executables
from jaxserve.engine.programs import Memory, Programs, Recall, Slots

State = tuple[Memory, Slots, Recall]


def empty_state(programs: Programs) -> State:
    pools = [*map(_zeros if programs.limits.gpu else _untouched, programs.memory.pools)]
    hidden, slots, recall = jax.tree.map(_zeros, (programs.memory.hidden, programs.slots, programs.recall))
    return Memory(pools, hidden), slots, recall


class Runner:
    def __init__(self, limits: Limits, executables: Executables, weights: list[jax.Array], state: State) -> None:
        self._limits, self.executables, self._weights = limits, executables, weights
        self._memory, self._slots, self._recall = state

    def forward(self, step: Step) -> None:
        for start in range(0, len(step.admissions), packing.ADMISSIONS):
            packed = packing.pack_admissions(step.admissions[start : start + packing.ADMISSIONS], self._limits)
            [self._slots] = self.executables.admit(self._slots, packed)
        for admission in step.admissions:
            if admission.order.sampling.adjusts:
                lines = packing.pack_history(admission, self._recall.history.shape[1])
                [self._recall] = self.executables.recall(self._recall, np.int32(admission.slot), lines)
        self._run_forward(step, bucket(list(self.executables.forward), len(step.tokens)))

    def sample(self, step: Step) -> Callable[[], Outcome]:
        """Follows the step's `forward`. Returns the function that waits for the step's end."""
        finite, chunk = self._finite, self._limits.score_chunk
        drawn = self._run_sample(step, bucket(list(self.executables.sample), len(step.draws))) if step.draws else None
        probed = [self._run_score(step.probes[start : start + chunk]) for start in range(0, len(step.probes), chunk)]

        def collect() -> Outcome:
            arrays = drawn if drawn is None else np.asarray(drawn), [*map(np.asarray, probed)]
            return packing.unpack_outcome(step, *arrays, finite=bool(finite))

        return collect

    def _run_forward(self, step: Step, size: int) -> None:
        packed = packing.pack_forward(step, size, self._limits)
        self._memory, self._slots, self._finite = self.executables.forward[size](
            self._weights, self._memory, self._slots, packed
        )
        self._finite.copy_to_host_async()

    def _run_sample(self, step: Step, size: int) -> jax.Array:
        arguments = self._weights, self._memory.hidden, self._slots, self._recall
        self._slots, self._recall, drawn = self.executables.sample[size](
            *arguments, packing.pack_draws(step.draws, size, self._limits)
        )
        drawn.copy_to_host_async()
        return drawn

    def _run_score(self, probes: list[Probe]) -> jax.Array:
        return self.executables.score(self._weights, self._memory.hidden, packing.pack_probes(probes, self._limits))[0]

    def warm_up(self) -> None:
        """On a GPU a program's first run loads its kernels, and may not fit. On a CPU the big ones only take long."""
        count = None if self._limits.gpu else 1
        for size in list(self.executables.forward)[:count]:
            self._run_forward(Step(), size)
        for size in list(self.executables.sample)[:count]:
            self._run_sample(Step(), size).block_until_ready()
        if self._limits.gpu:
            self._run_score([]).block_until_ready()


@functools.partial(jax.jit, static_argnums=0)
def _zeros(like: Any) -> Any:
    """Compiled, so that each device fills its own shard: otherwise the first makes a spare one to copy from."""
    return jax.lax.with_sharding_constraint(jnp.zeros(like.shape, like.dtype), like.sharding)


@functools.partial(jax.jit, static_argnums=0)
def _untouched(like: Any) -> Any:
    """Host memory that nothing has written, which costs neither time nor RAM until a page of it is used."""
    shard = jax.ShapeDtypeStruct(like.sharding.shard_shape(like.shape), like.dtype)
    allocate = buffer_callback(lambda context, out: None, shard)
    return jax.shard_map(
        allocate, mesh=like.sharding.mesh, in_specs=(), out_specs=like.sharding.spec, check_vma=False
    )()
