"""The real scheduler and loop over a device that computes nothing, for tests that count steps."""

import itertools
from collections import Counter, defaultdict, deque

import numpy as np

from jaxserve.engine.core import EngineCore
from jaxserve.engine.scheduler.scheduler import Scheduler
from jaxserve.engine.scheduler.step import StepOutput
from jaxserve.ipc.messages import EngineRequest, SamplingOptions
from jaxserve.planning.cache_layout import CacheLayout
from jaxserve.planning.limits import Limits

BUDGET = 512
SLOTS = 32
FEW = 3  # Steps: the one in flight, the request's own, and one to spare.


class Device:
    def __init__(self):
        self.in_flight = deque()
        self.steps = 0
        self.tokens = 0

    def launch(self, step):
        assert len(step.tokens) <= BUDGET
        self.in_flight.append(step)
        self.steps += 1
        self.tokens += len(step.tokens)

    def finish(self, masks):
        """A token's hidden state is its id."""
        step = self.in_flight.popleft()
        tokens = [abs(row.request_id) for row in step.sample_rows]
        sums = [np.sum(step.tokens[row.token_index :][: row.num_tokens], keepdims=True) for row in step.pool_rows]
        return lambda: StepOutput(tokens, [None] * len(tokens), [], pooled=sums)


class Harness:
    def __init__(self, pages=20_000, slots=SLOTS, stages=1, adapter_slots=1):
        limits = Limits(BUDGET, slots, pages, 16 * pages, CacheLayout(16))
        self.scheduler = Scheduler(limits, prefix_caching=True, num_stages=stages, num_lora_slots=adapter_slots)
        self.device = Device()
        self.engine = EngineCore(self.scheduler, self.device, lambda command: None)
        self.ids = itertools.count()
        self.made = Counter()
        self.num_steps = 0
        self.token_steps = defaultdict(list)

    def add(self, lengths, max_tokens, n=1, adapter="", grouped=True, priority=0):
        """One client request, with a prompt of each length. Returns the ids of its choices."""
        group = next(self.ids) if grouped else None
        ids = []
        for length in lengths:
            prompt = [next(self.ids)] * length
            for _ in range(n):
                ids.append(next(self.ids))
                request = EngineRequest(
                    ids[-1],
                    prompt,
                    [],
                    max_tokens,
                    frozenset(),
                    SamplingOptions(),
                    lora_key=adapter,
                    group=group,
                    priority=priority,
                )
                self.engine.handle(request)
        return ids

    def run_step(self, count=1):
        for _ in range(count):
            self.num_steps += 1
            for request_id in self.engine.step().ids:
                self.made[request_id] += 1
                self.token_steps[request_id].append(self.num_steps)

    def wait_for(self, ids, most=5000, each_step=lambda: None):
        """Returns the number of steps until each of them has a token."""
        began = self.num_steps
        while not all(self.made[request_id] for request_id in ids):
            assert self.num_steps - began < most, "a request starved"
            each_step()
            self.run_step()
        return self.num_steps - began

    def finish(self):
        while not self.engine.idle:
            self.run_step()
