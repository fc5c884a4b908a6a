"""Gives the simulated device a host cache: the real table and copier, with simulated threads and hosts."""

import os
import random
from concurrent.futures import Future
from unittest import mock

import numpy as np

from jaxserve.engine.kv_cache.host import copier
from jaxserve.engine.kv_cache.host.commands import Kind
from jaxserve.engine.kv_cache.host.host_cache import Copiers
from jaxserve.engine.kv_cache.host.table import BlockTable


def shared_memory(num_bytes):
    """Returns an open file, which is closed when it is collected."""
    memory = open(os.memfd_create("test-host-cache"), "r+b", buffering=0)  # noqa: SIM115
    memory.truncate(num_bytes)
    return memory


class SimulatedCopies:
    """Copies overtake the steps in flight, as they can in a last stage. So they may touch nothing that those use."""

    def __init__(self, device):
        self.device = device
        self.has_eagle_head = bool(device.drafter and device.drafter.is_eagle)

    def entry_bytes(self, kind):
        if kind is Kind.SNAPSHOT:
            return 8 * 11 if self.device.limits.num_states else 0  # A state is repeated, so that it takes many blocks.
        return 8 * self.device.limits.page_size * (1 + self.has_eagle_head)

    def gather(self, kind, indices):
        assert not any(set(indices) & use.written[kind] for use in self.device.uses_in_flight)
        if kind is Kind.SNAPSHOT:
            rows = [np.array([[self.device.states[index]] * 11 for index in indices], np.int64)]
        else:
            rows = [pool[indices] for pool in self._pools()]
        return lambda: [each.view(np.uint8) for each in rows]

    def empty_rows(self, kind):
        if kind is Kind.SNAPSHOT:
            return [np.zeros((1, 8 * 11), np.uint8)]
        limits = self.device.limits
        return [np.zeros((limits.pages_per_copy, 8 * limits.page_size), np.uint8) for _ in self._pools()]

    def upload(self, kind, rows):
        return [each.view(np.int64) for each in rows]

    def scatter(self, kind, uploaded, indices):
        assert not any(set(indices) & (use.written[kind] | use.read[kind]) for use in self.device.uses_in_flight)
        if kind is Kind.SNAPSHOT:
            [self.device.states[indices[0]]] = set(uploaded[0][0].tolist())
            return
        for pool, rows in zip(self._pools(), uploaded, strict=True):
            pool[indices] = rows[: len(indices)]

    def _pools(self):
        return [self.device.pool, self.device.drafter.pool] if self.has_eagle_head else [self.device.pool]


class SimulatedHosts:
    """The memory of each host, which outlives engines, and the threads of the current engine's copiers.

    Between two passes of the loop, each waiting job runs with the probability `speed`. All hosts copy from the one
    device, and the others write to it last, so it ends up with nonsense if any of them lacks an entry.
    """

    def __init__(self, num_bytes=2**20, num_hosts=1, speed=1.0, seed=0):
        self.memories = [shared_memory(num_bytes) for _ in range(num_hosts)]
        self.num_hosts = num_hosts
        self.speed = speed
        self._random = random.Random(seed)

    def attach(self, device, identity=b"model"):
        self._jobs = []
        self._answers = []
        self.tables = []
        self._copiers = []
        with mock.patch.object(copier, "ThreadPoolExecutor", lambda *_: self):
            for memory in self.memories:
                copies = SimulatedCopies(device)
                self.tables.append(BlockTable(memory.fileno(), copies.entry_bytes(Kind.PAGE), identity, writer=0))
                self._copiers.append(copier.Copier(self.tables[-1], copies, device.limits))
        self._copiers[0].wait = lambda seconds: None
        return Copiers(self._copiers[0], self)

    def submit(self, function, *arguments):
        self._jobs.append((Future(), function, arguments))
        return self._jobs[-1][0]

    def run_threads(self):
        self._random.shuffle(self._jobs)
        waiting = []
        for job, function, arguments in self._jobs:
            if self._random.random() < self.speed:
                job.set_result(function(*arguments))
            else:
                waiting.append((job, function, arguments))
        self._jobs = waiting
        for follower in self._copiers[1:]:
            self._answers += follower.collect()

    def damage(self, num_bytes):
        """Changes bytes anywhere in one host's memory, within the index too."""
        memory = self._random.choice(self.memories)
        for _ in range(num_bytes):
            offset = self._random.randrange(os.fstat(memory.fileno()).st_size)
            os.pwrite(memory.fileno(), self._random.randbytes(1), offset)

    def relay(self, commands):
        for follower in self._copiers[1:]:
            follower.run(commands)

    def receive_answers(self):
        answers, self._answers = self._answers, []
        return answers
