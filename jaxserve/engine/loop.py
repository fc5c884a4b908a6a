"""The engine's loop, which keeps two steps in flight so that the device never waits for the host."""

import jax
import numpy as np

from jaxserve.engine.batch import Step
from jaxserve.engine.runner import Runner
from jaxserve.engine.scheduler import Scheduler
from jaxserve.messages import Report


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler, self.runner = scheduler, runner
        self._in_flight: tuple[Step, jax.Array] | None = None

    @property
    def idle(self) -> bool:
        load = self.scheduler.load
        return not (self._in_flight or load.running or load.waiting)

    def turn(self) -> Report:
        """Launches the forward pass of step N+1, waits for the tokens of step N, then launches the sampling of N+1."""
        previous, self._in_flight = self._in_flight, None
        if step := self.scheduler.schedule():
            self._in_flight = step, self.runner.forward(step)
        tokens = np.asarray(previous[1]).ravel()[: len(previous[0].draws)].tolist() if previous else []
        if step and step.draws:
            self._in_flight = step, self.runner.sample(step)
        report = self.scheduler.land(previous[0], tokens) if previous else Report()
        report.load = self.scheduler.load
        return report
