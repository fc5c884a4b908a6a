"""The engine's loop, which keeps two steps in flight so that the device never waits for the host."""

from collections.abc import Callable

from jaxserve.engine.batch import Outcome, Step
from jaxserve.engine.runner import Runner
from jaxserve.engine.scheduler import Scheduler
from jaxserve.messages import Report


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler, self.runner = scheduler, runner
        self._in_flight: tuple[Step, Callable[[], Outcome]] | None = None

    @property
    def idle(self) -> bool:
        load = self.scheduler.load
        return not (self._in_flight or load.running or load.waiting)

    def turn(self) -> Report:
        """Launches the forward pass of step N+1, waits for the tokens of step N, then launches the sampling of N+1."""
        report = Report()
        if step := self.scheduler.schedule(report, self.runner.executables.most_tokens):
            self.runner.forward(step)
        if self._in_flight:
            previous, collect = self._in_flight
            self.scheduler.land(previous, collect(), report)
        self._in_flight = (step, self.runner.sample(step)) if step else None
        report.load = self.scheduler.load
        return report
