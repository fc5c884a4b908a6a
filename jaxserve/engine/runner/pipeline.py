"""Passes each step through this host's pipeline stages. Every host makes the same calls, in the same order."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import jax

from jaxserve.engine.runner.model_runner import ModelRunner
from jaxserve.engine.runner.stage_transfer import StageTransfer
from jaxserve.engine.scheduler.step import GrammarMasks, Step, StepOutput
from jaxserve.ipc.messages import LoraAdapter, UnloadLora
from jaxserve.planning.limits import Limits
from jaxserve_sharding.mesh import sharding


@dataclass(slots=True)
class _StepInFlight:
    step: Step
    size: int  # Its bucket.
    lora_loads: list[tuple[int, LoraAdapter]]
    hidden: jax.Array | None = None  # From the latest stage that this host has launched for it.


class Pipeline:
    """Runs steps through this host's stages, of which there is one without pipeline parallelism.

    Devices run their work in order, so stages need no threads.

    The last stage gets a step only once the step before it has been sampled, since both use one buffer of hidden
    states. Sampling is launched as late as possible, because outside a CUDA graph its conditionals make the host wait.
    """

    def __init__(
        self,
        limits: Limits,
        early_stages: list[ModelRunner],
        last_stage: ModelRunner | None,
        receiver: StageTransfer | None = None,
        sender: StageTransfer | None = None,
    ) -> None:
        """`last_stage` is the model's last, if this host has it. The transfers join this host's stages to others'."""
        self._limits = limits
        self._early_stages = early_stages
        self._last_stage = last_stage
        self._receiver = receiver
        self._sender = sender
        self.runners = [*early_stages, last_stage] if last_stage else early_stages
        self._in_flight: deque[_StepInFlight] = deque()
        self._loras: dict[str, LoraAdapter] = {}

    def update_loras(self, command: LoraAdapter | UnloadLora) -> None:
        """Keeps an adapter on the host until a step loads it into a slot, or drops it."""
        if isinstance(command, LoraAdapter):
            self._loras[command.key] = command
        else:
            del self._loras[command.key]

    def launch(self, step: Step, size: int | None = None) -> None:
        """Starts a step in the early stages. The last stage starts it now if it is idle, and otherwise in `finish`."""
        size = size or self._limits.token_bucket(len(step.tokens), step.num_rows)
        lora_loads = [(slot, self._loras[key]) for slot, key in step.lora_loads]
        in_flight = _StepInFlight(step, size, lora_loads)
        for runner in self._early_stages:
            in_flight.hidden = self._forward(runner, in_flight)
        if self._sender and in_flight.hidden is not None:
            self._sender.send(in_flight.hidden)
        self._in_flight.append(in_flight)
        if len(self._in_flight) == 1:
            self._feed_last_stage()

    def finish(self, masks: GrammarMasks | None = None) -> Callable[[], StepOutput]:
        """Launches the sampling of the oldest step. Returns a function that waits for this host's part of that step."""
        oldest = self._in_flight.popleft()
        if self._last_stage:
            wait_for_output = self._last_stage.sample(oldest.step, masks)
            self._feed_last_stage()
            return wait_for_output

        def wait_for_hidden_states() -> StepOutput:
            jax.block_until_ready(oldest.hidden)
            return StepOutput([], [], [])

        return wait_for_hidden_states

    def _feed_last_stage(self) -> None:
        if self._last_stage and self._in_flight:
            self._forward(self._last_stage, self._in_flight[0])

    def _forward(self, runner: ModelRunner, in_flight: _StepInFlight) -> jax.Array:
        for slot, adapter in in_flight.lora_loads:
            runner.load_lora(slot, adapter)
        hidden = None
        if in_flight.hidden is not None:
            hidden = jax.device_put(in_flight.hidden, sharding(runner.mesh, None, None))
        elif self._receiver:  # A transfer holds up the devices of both sides, so the receiver joins it only now.
            hidden = self._receiver.receive(in_flight.size)
        return runner.forward(in_flight.step, in_flight.size, hidden)
