"""Passes each step through this host's stages. Every host makes the same calls, in the same order."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxserve.engine.runner.model_runner import ModelRunner
from jaxserve.engine.runner.stage_transfer import StageTransfer
from jaxserve.engine.scheduler.step import GrammarMasks, Step, StepOutput
from jaxserve.ipc.messages import LoraAdapter, UnloadLora
from jaxserve.planning.limits import Limits, bucket
from jaxserve_sharding.mesh import sharding


class _Flight(NamedTuple):
    step: Step
    size: int
    installs: list[tuple[int, LoraAdapter]]
    hidden: jax.Array | None  # Out of the latest stage that this host has launched for it.


class Pipeline:
    """Devices run what they are given in order, so stages work at the same time with no thread of ours.

    The last stage is given a step only when the one before it has been sampled: both use one buffer of hidden states.
    Sampling is launched as late as can be, because outside a CUDA graph its conditions make the host wait.
    """

    def __init__(
        self,
        limits: Limits,
        early: list[ModelRunner],
        last: ModelRunner | None,
        inlet: StageTransfer | None = None,
        outlet: StageTransfer | None = None,
    ) -> None:
        """`early` are this host's stages but for the model's last. The crossings join them to other hosts'."""
        self._limits, self._early, self._last, self._inlet, self._outlet = limits, early, last, inlet, outlet
        self.runners = [*early, last] if last else early
        self._flights: deque[_Flight] = deque()
        self._adapters: dict[str, LoraAdapter] = {}

    def keep(self, order: LoraAdapter | UnloadLora) -> None:
        if isinstance(order, LoraAdapter):
            self._adapters[order.key] = order
        else:
            del self._adapters[order.key]

    @property
    def most_tokens(self) -> int:
        """That a step can have by now."""
        return min(self.token_buckets()[-1], self._limits.tokens)

    def launch(self, step: Step, size: int | None = None) -> None:
        installs = [(slot, self._adapters[key]) for slot, key in step.installs]
        flight = _Flight(step, size or bucket(self.token_buckets(), len(step.tokens)), installs, None)
        for runner in self._early:
            flight = flight._replace(hidden=self._forward(runner, flight))
        if self._outlet and flight.hidden is not None:
            self._outlet.send(flight.hidden)
        self._flights.append(flight)
        if len(self._flights) == 1:
            self._feed_last_stage()

    def finish(self, masks: GrammarMasks | None = None) -> Callable[[], StepOutput]:
        """Launches the rest of the oldest step. Returns the function that waits for this host's part of it."""
        step, *_, hidden = self._flights.popleft()
        if self._last:
            collect = self._last.sample(step, masks)
            self._feed_last_stage()
            return collect

        def wait() -> StepOutput:
            jax.block_until_ready(hidden)
            return StepOutput([], [], [])

        return wait

    def token_buckets(self) -> list[int]:
        """The sizes of step for which every stage has loaded its program, smallest first."""
        return sorted(set.intersection(*(set(runner.executables.forward) for runner in self.runners)))

    def draw_buckets(self) -> list[int]:
        """The same for the sampler. A host without the last stage is in a group, which loads every size."""
        return list(self._last.executables.sample) if self._last else self._limits.draw_buckets

    def _feed_last_stage(self) -> None:
        if self._last and self._flights:
            self._forward(self._last, self._flights[0])

    def _forward(self, runner: ModelRunner, flight: _Flight) -> jax.Array:
        """A crossing holds up the devices of both sides, so the receiver joins it only now that it needs the step."""
        for slot, adapter in flight.installs:
            runner.install(slot, adapter)
        if flight.hidden is not None:
            carried = jax.device_put(flight.hidden, sharding(runner.mesh, None, "embed"))
        else:
            carried = self._inlet.receive(flight.size) if self._inlet else None
        return runner.forward(flight.step, flight.size, carried)
