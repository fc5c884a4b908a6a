"""Starts and stops the replicas of a server, and holds what they share. Without -dp there is one replica."""

import asyncio
import dataclasses
import logging

from jaxserve.checkpoint.draft import with_resolved_method
from jaxserve.checkpoint.tensors import CheckpointReader
from jaxserve.config.settings import Config
from jaxserve.errors import EngineCrashError, StartupError
from jaxserve.ipc.messages import Ready, Start
from jaxserve.models.model_config import ModelConfig
from jaxserve.planning.placement import describe_experts_of_replicas
from jaxserve.supervisor.environment import resolve_device
from jaxserve.supervisor.multihost.fingerprint import Fingerprint
from jaxserve.supervisor.replica_log import logging_as_replica
from jaxserve.supervisor.shared_memory import SharedMemory
from jaxserve.supervisor.shared_weights import SharedWeights
from jaxserve.supervisor.supervisor import Supervisor
from jaxserve.supervisor.weight_files import WeightFiles

log = logging.getLogger("jaxserve")

# If this many replicas fail to start, one after the other, the cause is taken to be the settings and not a GPU.
_FAILURES_TO_GIVE_UP = 2


class ReplicaSet:
    """One `Supervisor` for each replica. They share the weight files and the host cache."""

    def __init__(self, config: Config, shared_weights: SharedWeights | None = None) -> None:
        """Only with `shared_weights` can the weights be updated. The caller closes it."""
        self.config = dataclasses.replace(resolve_device(config), api_key=())
        self.shared_weights = shared_weights
        self._files = WeightFiles(shared_weights)
        self._shared_memory = SharedMemory(self.config)
        self.supervisors = [
            Supervisor(self.config, replica, self._files, self._shared_memory)
            for replica in range(config.data_parallel_size)
        ]

    @property
    def first(self) -> Supervisor:
        """The supervisor of replica 0. A server of several hosts has no other."""
        return self.supervisors[0]

    async def spawn(self) -> None:
        """Starts the first engine process, unless it runs already. It imports JAX while the checkpoint is found."""
        await self._spawn(self.first)

    async def start(
        self,
        model_config: ModelConfig,
        tensors: CheckpointReader | None,
        draft_tensors: CheckpointReader | None,
        checkpoint: Fingerprint,
    ) -> list[Ready | StartupError]:
        """Returns how the start of each replica ended. Raises `StartupError` if none is ready.

        One replica starts alone. The others then start together, with its choices and from its compile cache. Every
        engine reads the files that `tensors` and `draft_tensors` have open, which stay open until `stop`.
        """
        self._files.keep(tensors, draft_tensors)
        if text := describe_experts_of_replicas(self.config, model_config):
            log.info("%s", text)
        for supervisor in self.supervisors:
            await self._spawn(supervisor)
        start = Start(with_resolved_method(self.config, model_config), model_config, folder="", disabled_kernels={})
        failures, ready = await self._start_one(start, checkpoint)

        # Accepted requests rely on these choices, so no later engine of any replica may make others.
        for supervisor in self.supervisors:
            supervisor.adopt_choices(start, ready)
        others = self.supervisors[len(failures) + 1 :]
        results = await asyncio.gather(*(self._start_beside_others(other, checkpoint) for other in others))
        return [*failures, ready, *results]

    async def sleep(self) -> None:
        await asyncio.gather(*(supervisor.sleep() for supervisor in self.supervisors))

    async def wake_up(self) -> list[Ready | StartupError]:
        """Returns how the start of each replica ended. If none is ready, they sleep on, and it raises StartupError."""
        results = await asyncio.gather(*(self._start_beside_others(each, {}) for each in self.supervisors))
        errors = [result for result in results if isinstance(result, StartupError)]
        if len(errors) == len(results):
            await self.sleep()
            raise errors[0]
        return results

    async def stop(self, error: StartupError | None = None) -> None:
        """Ends this host's engines. The other hosts exit too, with `error` if there is one."""
        await asyncio.gather(*(supervisor.stop(error) for supervisor in self.supervisors))
        self._files.close()
        self._shared_memory.close()

    async def _spawn(self, supervisor: Supervisor) -> None:
        with logging_as_replica(self.config, supervisor.replica):
            await supervisor.spawn()

    async def _start_one(self, start: Start, checkpoint: Fingerprint) -> tuple[list[StartupError], Ready]:
        """Starts the first replica that can start. Also returns the errors of those before it."""
        failures: list[StartupError] = []
        for supervisor in self.supervisors[:_FAILURES_TO_GIVE_UP]:
            with logging_as_replica(self.config, supervisor.replica):
                supervisor.configure(start)
                try:
                    return failures, await supervisor.start(checkpoint, progress_bar=True)
                except StartupError as error:
                    failures.append(error)
                    gpu_may_be_dead = isinstance(error, EngineCrashError) or supervisor.failed_to_open_devices
                    if not gpu_may_be_dead:
                        raise
        raise failures[0]

    async def _start_beside_others(self, supervisor: Supervisor, checkpoint: Fingerprint) -> Ready | StartupError:
        with logging_as_replica(self.config, supervisor.replica):
            try:
                return await supervisor.start(checkpoint, progress_bar=False)
            except StartupError as error:
                return error
