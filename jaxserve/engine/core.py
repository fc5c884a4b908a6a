"""The engine's loop, which keeps several steps in flight so that no stage waits for the host or for another stage."""

from collections import deque
from collections.abc import Callable

from jaxserve.engine.multihost.peers import Finish, Launch, Replayed
from jaxserve.engine.runner.pipeline import Pipeline
from jaxserve.engine.scheduler.grammar_masks import GrammarPool
from jaxserve.engine.scheduler.scheduler import Scheduler
from jaxserve.engine.scheduler.step import Step
from jaxserve.ipc.messages import Abort, Command, EngineOutput, EngineRequest, Vocabulary


class EngineCore:
    def __init__(self, scheduler: Scheduler, pipeline: Pipeline, relay: Callable[[Replayed], None]) -> None:
        """`relay` has the other hosts make the same calls on their own stages."""
        self.scheduler, self.pipeline, self._relay = scheduler, pipeline, relay
        self._depth = max(2, scheduler.stages)
        self._in_flight: deque[Step] = deque()
        self._guides = GrammarPool()
        self.announce: Callable[[EngineOutput], None] = lambda report: None  # Sends a report in the middle of a turn.

    @property
    def idle(self) -> bool:
        load = self.scheduler.load
        return not (self._in_flight or load.running or load.waiting)

    def take(self, order: Command) -> None:
        if isinstance(order, EngineRequest):
            self.scheduler.add(order, self._guides.guide(order) if order.grammar else None)
        elif isinstance(order, Vocabulary):
            self._guides.learn(order)
        elif isinstance(order, Abort):
            self.scheduler.remove(order.id)
        else:
            self._relay(order)
            self.pipeline.keep(order)

    def step(self) -> EngineOutput:
        """Launches one more step, and unless there is then both room and work for another, waits for the oldest."""
        report = EngineOutput()
        if step := self.scheduler.schedule(report, self.pipeline.most_tokens):
            if report.started:
                self.announce(EngineOutput(launching=list(report.started)))
            self._relay(Launch(step))
            self.pipeline.launch(step)
            self._in_flight.append(step)
        self._guides.collect(wait=0 if self._in_flight else 0.02)
        if self._in_flight and (not step or len(self._in_flight) == self._depth or self.scheduler.blocked):
            oldest = self._in_flight.popleft()
            masks = self.scheduler.masks(oldest, report) if oldest.guided else None  # While its forward pass runs.
            self._relay(Finish(masks))
            self.scheduler.update_from_output(oldest, self.pipeline.finish(masks)(), report)
        report.load = self.scheduler.load
        return report
