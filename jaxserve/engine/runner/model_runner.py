"""Holds one stage's arrays and launches steps on them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from jaxserve.checkpoint.lora.shard import place_factor
from jaxserve.engine.runner import packing
from jaxserve.engine.runner.executables import Executables
from jaxserve.engine.runner.programs import DeviceBuffers, PenaltyState, Programs, Slots
from jaxserve.engine.scheduler.step import GrammarMasks, PromptLogprobRow, Step, StepOutput
from jaxserve.ipc.messages import LoraAdapter
from jaxserve.models.matrices import Matrix
from jaxserve.planning.limits import bucket
from jaxserve_sharding.mesh import sharding

State = tuple[DeviceBuffers, Slots, PenaltyState | None]


def empty_state(programs: Programs) -> State:
    pools = [*map(_zeros if programs.limits.gpu else _untouched, programs.memory.pools)]
    hidden, slots, recall = jax.tree.map(_zeros, (programs.memory.hidden, programs.slots, programs.recall))
    return DeviceBuffers(pools, hidden), slots, recall


class ModelRunner:
    def __init__(
        self,
        programs: Programs,
        executables: Executables,
        weights: list[jax.Array],
        state: State,
        order: Callable[[Matrix | None], np.ndarray | None],
    ) -> None:
        """`order` gives that of a matrix's split side, which its adapters must follow."""
        self._limits, self.executables, self._weights = programs.limits, executables, weights
        self._memory, self._slots, self._recall = state
        self._head = programs.head_weights(weights)
        self.mesh, self._programs, self._order = programs.runtime.mesh, programs, order
        self._none_banned = {  # They stay on the device, so a step with no grammar sends it no masks.
            size: _placed(packing.pack_masks(GrammarMasks([], []), size, programs.vocabulary), sharding(self.mesh))
            for size in (self._limits.draw_buckets if programs.stage.last else ())
        }

    def install(self, slot: int, adapter: LoraAdapter) -> None:
        programs, listed = self._programs, list(self._programs.listed.values())
        factors = [
            place_factor(
                adapter,
                listed[at],
                programs.model.adapter_rank,
                self._order(listed[at].matrix),
                self.mesh,
                programs.dtype,
            )
            for at in programs.adapted
        ]
        [stacks] = self.executables.single["install"](
            [self._weights[at] for at in programs.adapted], np.int32(slot), factors
        )
        for at, stack in zip(programs.adapted, stacks, strict=True):
            self._weights[at] = stack

    def forward(self, step: Step, size: int, carried: jax.Array | None) -> jax.Array:
        """Takes the hidden states of the stage before, if there is one. Returns those for the next, if there is one."""
        single = self.executables.single
        for start in range(0, len(step.admissions), packing.ADMISSIONS):
            packed = packing.pack_admissions(step.admissions[start : start + packing.ADMISSIONS], self._limits)
            [self._slots] = single["admit"](self._slots, packed)
        for admission in step.admissions:
            if self._recall and admission.order.sampling.adjusts:
                lines = packing.pack_history(admission, self._programs.vocabulary)
                placed = tuple(_placed(line, sharding(self.mesh, "vocab")) for line in lines)
                [self._recall] = single["recall"](self._recall, np.int32(admission.slot), placed)
        self._memory, self._slots, self._answer = self.executables.forward[size](
            self._weights, self._memory, self._slots, packing.pack_forward(step, size, self._limits), carried
        )
        if self._recall:
            self._answer.copy_to_host_async()
        return self._answer

    def sample(self, step: Step, masks: GrammarMasks | None) -> Callable[[], StepOutput]:
        """Follows the step's `forward` in the last stage. Returns the function that waits for the step's end."""
        finite, chunk = self._answer, self._limits.score_chunk
        size = bucket(list(self.executables.sample), len(step.draws))
        drawn = self._run_sample(step, size, masks) if step.draws else None
        probed = [self._run_score(step.probes[start : start + chunk]) for start in range(0, len(step.probes), chunk)]

        def collect() -> StepOutput:
            arrays = drawn if drawn is None else np.asarray(drawn), [*map(np.asarray, probed)]
            return packing.unpack_outcome(step, *arrays, finite=bool(np.asarray(finite)))

        return collect

    def _run_sample(self, step: Step, size: int, masks: GrammarMasks | None) -> jax.Array:
        banned = packing.pack_masks(masks, size, self._programs.vocabulary) if masks else self._none_banned[size]
        arguments = self._head, self._memory.hidden, self._slots, self._recall
        self._slots, self._recall, drawn = self.executables.sample[size](
            *arguments, packing.pack_draws(step.draws, size, self._limits), banned
        )
        drawn.copy_to_host_async()
        return drawn

    def _run_score(self, probes: list[PromptLogprobRow]) -> jax.Array:
        packed = packing.pack_probes(probes, self._limits)
        return self.executables.single["score"](self._head, self._memory.hidden, packed)[0]


def _placed(array: np.ndarray, where: jax.sharding.Sharding) -> jax.Array:
    return jax.make_array_from_callback(array.shape, where, array.__getitem__)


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
