"""One pass of the engine's loop. Several steps are in flight, so no device waits for the host or for another stage."""

from collections import deque
from collections.abc import Callable

from jaxserve.engine.multihost.peers import FinishStep, LaunchStep, RelayedCommand
from jaxserve.engine.runner.pipeline import Pipeline
from jaxserve.engine.scheduler.grammar_masks import GrammarPool
from jaxserve.engine.scheduler.scheduler import Scheduler
from jaxserve.engine.scheduler.step import Step
from jaxserve.engine.scheduler.thinking_budget import BudgetState
from jaxserve.engine.weight_updater import WeightUpdater
from jaxserve.ipc.messages import Abort, Command, EngineOutput, EngineRequest, UpdatedWeights, Vocabulary

_GRAMMAR_WAIT_SECONDS = 0.02  # With nothing in flight, the loop waits this long for a thread that works on a grammar.


class EngineCore:
    def __init__(
        self,
        scheduler: Scheduler,
        pipeline: Pipeline,
        relay: Callable[[RelayedCommand], None],
        weight_updater: WeightUpdater | None = None,
    ) -> None:
        """`relay` has the other hosts make the same calls on their own pipeline stages."""
        self.scheduler = scheduler
        self.pipeline = pipeline
        self._relay = relay
        self._weight_updater = weight_updater
        self._max_in_flight = max(2, scheduler.num_stages)
        self._in_flight: deque[Step] = deque()
        self._host_cache = scheduler.host_cache
        self._grammars = GrammarPool()
        self._pieces: list[bytes] = []
        # This sends an output at once, such as the new requests before their first step, in case they crash the engine.
        self.announce: Callable[[EngineOutput], None] = lambda output: None

    @property
    def idle(self) -> bool:
        is_copying = self._host_cache is not None and self._host_cache.busy
        return not (self._in_flight or self.scheduler.has_requests or is_copying)

    def handle(self, command: Command) -> None:
        if isinstance(command, EngineRequest):
            grammar = self._grammars.state_for(command) if command.grammar else None
            budget = None
            if command.thinking_budget:
                budget = BudgetState(command.thinking_budget, len(command.prompt), self._pieces)
            self.scheduler.add(command, grammar, budget)
        elif isinstance(command, Abort):
            self.scheduler.remove(command.id)
        elif isinstance(command, Vocabulary):
            self._grammars.set_vocabulary(command)
            self._pieces = command.pieces
        elif isinstance(command, UpdatedWeights):
            self._update_weights(command)
        else:
            self._relay(command)
            self.pipeline.update_loras(command)

    def _update_weights(self, update: UpdatedWeights) -> None:
        """No client's request is open, but steps of one that has just ended may be in flight."""
        assert self._weight_updater
        while not self.idle:
            self.announce(self.step())
        self._weight_updater.apply(update, heartbeat=lambda: self.announce(EngineOutput()))
        self.announce(EngineOutput(weights_version=update.version))

    def step(self) -> EngineOutput:
        """Launches one more step. Then, unless there is both room and work for another, waits for the oldest."""
        output = EngineOutput()
        step = self.scheduler.schedule(output)
        if step:
            self._launch(step, output)
        self._grammars.collect(wait=0 if self._in_flight else _GRAMMAR_WAIT_SECONDS)
        self._launch_copies()

        has_room = len(self._in_flight) < self._max_in_flight
        can_launch_more = step is not None and has_room
        if self._in_flight and not can_launch_more:
            self._finish_oldest(output)
            self._launch_copies()
        elif not self._in_flight and self._host_cache and self._host_cache.busy:
            self._host_cache.wait()
        output.stats = self.scheduler.stats
        return output

    def _launch(self, step: Step, output: EngineOutput) -> None:
        if output.started:
            self.announce(EngineOutput(launching=list(output.started)))
        self._relay(LaunchStep(step))
        self.pipeline.launch(step)
        self._in_flight.append(step)
        if self._host_cache:
            self._host_cache.launch_step()

    def _launch_copies(self) -> None:
        if self._host_cache:
            self._host_cache.launch_copies()

    def _finish_oldest(self, output: EngineOutput) -> None:
        step = self._in_flight.popleft()
        masks = None
        if step.grammar_rows:  # They are computed while the step's forward pass runs.
            masks = self.scheduler.grammar_masks(step, output)
        self._relay(FinishStep(masks))
        wait_for_output = self.pipeline.finish(masks)
        step_output = wait_for_output()
        self.scheduler.update_from_output(step, step_output, output)
        if self._host_cache:
            self._host_cache.finish_step(finite=step_output.finite)
