"""Replaces the weights on the devices with updated ones. They have the old shapes, so nothing is compiled."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import jax

from jaxserve.checkpoint.loader import WeightLoader
from jaxserve.checkpoint.parallel_load import place_all
from jaxserve.checkpoint.updates import UpdatedTensors, source_tensors
from jaxserve.engine.runner.model_runner import ModelRunner
from jaxserve.ipc.messages import UpdatedWeights
from jaxserve.models.tensor_names import stored_name


class WeightUpdater:
    def __init__(self, runners: Sequence[ModelRunner], loader: WeightLoader, tensors: UpdatedTensors) -> None:
        """`loader` reads from `tensors`."""
        self._runners = runners
        self._loader = loader
        self._tensors = tensors

    def apply(self, update: UpdatedWeights, heartbeat: Callable[[], None]) -> None:
        """Loads each array again that is made from a tensor which this engine has in an older version."""
        changed = {name for name, tensor in update.tensors.items() if self._tensors.updated.get(name) != tensor}
        self._tensors.updated = update.tensors
        for runner, sources in zip(self._runners, self._sources, strict=True):
            names = [name for name, tensors in sources.items() if not changed.isdisjoint(tensors)]
            runner.replace_weights(names, self._load(runner, names, heartbeat))

    def _load(self, runner: ModelRunner, names: list[str], heartbeat: Callable[[], None]) -> Iterator[jax.Array]:
        weights = [runner.programs.weights[name] for name in names]
        for array in place_all(self._loader, weights, runner.mesh):
            heartbeat()
            yield array

    @cached_property
    def _sources(self) -> list[dict[str, list[str]]]:
        """For each stage: the checkpoint's tensors that each of its arrays is made from."""
        sources = []
        for runner in self._runners:
            stored = runner.programs.model.stored_tensors
            of_stage = {}
            for name, weight in runner.programs.weights.items():
                of_stage[name] = [stored_name(stored, tensor) for tensor in source_tensors(weight)]
            sources.append(of_stage)
        return sources
