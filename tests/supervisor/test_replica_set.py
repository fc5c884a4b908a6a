"""What the replicas of a server share as they start, and what they do not."""

import asyncio

from jaxserve.config.settings import Config
from jaxserve.ipc.messages import Ready, StartupFailure
from jaxserve.supervisor.crash import signatures
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve.supervisor.replica_set import ReplicaSet
from jaxserve.supervisor.supervisor import Supervisor
from tests.support.grammars import opened


def test_a_kernel_that_fails_on_one_faulty_gpu_stays_in_use_on_the_others(monkeypatch):
    launches = []

    async def launch(self, config, *, progress_bar):
        launches.append((self.replica, list(self._start.disabled_kernels)))
        if self.replica > 0:
            return Ready(**dict.fromkeys(Ready.__struct_fields__) | {"dtype": "float32", "max_model_len": 64})
        if not self._start.disabled_kernels:
            return StartupFailure("its results are wrong", "", kernel="pallas")
        return EngineCrash("warming up", "was killed by SIGABRT", signatures.HARDWARE)

    async def do_nothing(self):
        pass

    monkeypatch.setattr(Supervisor, "_launch_once", launch)
    monkeypatch.setattr(Supervisor, "spawn", do_nothing)
    replicas = ReplicaSet(Config(model="tiny", device="cpu", data_parallel_size=3))
    results = asyncio.run(replicas.start(opened("llama3-tiny").model_config, None, None, {}))
    assert [isinstance(result, Ready) for result in results] == [False, True, True]
    assert launches == [(0, []), (0, ["pallas"]), (1, []), (2, [])]
