"""The real dispatcher and real schedulers in one process, on devices whose tokens can be foretold."""

import zlib
from collections import deque
from types import SimpleNamespace

from jaxserve.config.settings import Config
from jaxserve.engine.core import EngineCore
from jaxserve.engine.scheduler.scheduler import Scheduler
from jaxserve.engine.scheduler.step import StepOutput
from jaxserve.frontend.dispatcher import Dispatcher
from jaxserve.frontend.inputs.processor import InputProcessor
from jaxserve.frontend.metrics import Metrics
from jaxserve.frontend.outputs.choice import ChoiceStream
from jaxserve.frontend.outputs.request_stream import RequestStream
from jaxserve.planning.cache_layout import CacheLayout
from jaxserve.planning.limits import Limits
from jaxserve.supervisor.crash import signatures
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve_client.requests import checked_request
from tests.support.grammars import opened

ABORTED = EngineCrash("serving", "was killed by SIGABRT", signatures.UNKNOWN)
KILLED = EngineCrash("serving", "was killed by SIGKILL", signatures.KILLED)
PAGE_TOKENS = 16
TICK_SECONDS = 0.01


def token_at(prompt, choice, position):
    return 10 + zlib.crc32(repr((prompt, choice, position)).encode()) % 400


def is_whole(reply):
    """Returns whether each choice has all of its tokens, each once and in its place."""
    for choice in reply.choices:
        request = choice.engine_request()
        positions = range(len(request.prompt), len(request.prompt) + request.max_tokens)
        if choice.tokens != [token_at(request.prompt, request.sampling.choice, at) for at in positions]:
            return False
    return reply.error is None


class Crashed(Exception):
    pass


class Device:
    """It crashes in the step that would give token N to a request with the salt "poison N"."""

    def __init__(self):
        self.requests = {}
        self.steps = deque()

    def launch(self, step):
        self.requests |= {new.request.id: new.request for new in step.new_requests}
        for row in step.sample_rows:
            request = self.requests[row.request_id]
            if request.cache_salt == f"poison {row.position - len(request.prompt)}":
                raise Crashed
        self.steps.append(step)

    def finish(self, masks):
        tokens = []
        for row in self.steps.popleft().sample_rows:
            request = self.requests[row.request_id]
            tokens.append(token_at(request.prompt, request.sampling.choice, row.position))
        return lambda: StepOutput(tokens, [None] * len(tokens), [])


class Replica:
    """An engine, with the messages that are on their way to it and from it."""

    def __init__(self):
        self.engine = None
        self.inbox = deque()
        self.outbox = deque()
        self.num_crashes = 0
        self.restart_at = None


class Replicas:
    """Each `tick` is one step of every engine. A crashed engine is replaced `restart_ticks` later."""

    def __init__(self, count, *, slots=4, pages=400, max_length=400, restart_ticks=30, policy="fcfs"):
        self.model = opened("llama3-tiny")
        self.limits = Limits(64, slots, pages, max_length, CacheLayout(PAGE_TOKENS))
        self.restart_ticks = restart_ticks
        self.now = 0
        self.processor = InputProcessor(self.model, max_length, 20, 0, has_priorities=policy == "priority")
        config = Config(model="tiny", data_parallel_size=count, scheduling_policy=policy)
        self.metrics = Metrics(config)
        self.replicas = [Replica() for _ in range(count)]
        senders = [replica.inbox.append for replica in self.replicas]
        self.dispatcher = Dispatcher(config, senders, self.metrics, clock=lambda: (1 + self.now) * TICK_SECONDS)
        self.metrics.count_unsent = self.dispatcher.count_unsent
        self.clients = self.dispatcher.clients
        for index in range(count):
            self.start(index)

    def ask(self, *prompts, **keywords):
        request = checked_request(list(prompts), {"max_tokens": 12, "ignore_eos": True, **keywords})
        tokenizer = self.model.tokenizer
        made = self.processor.make_engine_requests(request, list(prompts))
        streams = [[ChoiceStream(choice, request.sampling, tokenizer) for choice in group] for group in made]
        reply = RequestStream("", streams, request.sampling, tokenizer, SimpleNamespace(wake=lambda _: None))
        self.dispatcher.add(reply, 0)
        return reply

    def replica_of(self, reply):
        return self.dispatcher.live[reply.choices[0].id].prompt.replica

    def start(self, index):
        replica = self.replicas[index]
        replica.inbox.clear()
        replica.restart_at = None
        replica.engine = EngineCore(Scheduler(self.limits, prefix_caching=True), Device(), lambda command: None)
        replica.engine.announce = replica.outbox.append
        limits = self.limits
        ready = SimpleNamespace(
            max_model_len=limits.max_model_len,
            max_num_seqs=limits.max_num_seqs,
            kv_pages=limits.num_pages,
            kv_tokens=limits.kv_cache_tokens,
            **dict.fromkeys(("device", "devices", "dtype", "attention_backend", "kv_quantization")),
            disabled_kernels=[],
        )
        self.metrics.engines[index].on_ready(ready, {}, safe_mode=False)
        self.dispatcher.on_new_engine(self.clients[index], ready)

    def crash(self, index, crash):
        """As on a socket, what the engine had sent arrives first."""
        replica = self.replicas[index]
        self.deliver(index)
        replica.engine = None
        replica.num_crashes += 1
        replica.restart_at = self.now + self.restart_ticks
        self.dispatcher.on_silent(self.clients[index])
        self.dispatcher.on_crash(self.clients[index], crash)

    def step(self, index):
        replica = self.replicas[index]
        if replica.engine is None:
            if self.now >= replica.restart_at:
                self.start(index)
            return
        if replica.engine.idle and not replica.inbox:
            return
        try:
            while replica.inbox:
                replica.engine.handle(replica.inbox.popleft())
            replica.outbox.append(replica.engine.step())
        except Crashed:
            self.crash(index, ABORTED)

    def deliver(self, index):
        outbox = self.replicas[index].outbox
        while outbox:
            self.dispatcher.on_output(self.clients[index], outbox.popleft())

    def tick(self, count=1):
        for _ in range(count):
            self.now += 1
            for index in range(len(self.replicas)):
                self.step(index)
                self.deliver(index)

    def run_until(self, condition):
        """Returns how many ticks that took."""
        start = self.now
        while not condition():
            assert self.now - start < 5000, "no progress"
            self.tick()
        return self.now - start

    def finish(self):
        return self.run_until(lambda: not self.dispatcher.live)

    @property
    def crashes(self):
        return [replica.num_crashes for replica in self.replicas]

    def total(self, name):
        families = self.metrics.registry.collect()
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)
