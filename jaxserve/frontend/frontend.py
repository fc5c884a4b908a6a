"""The one front end behind every door: it admits requests, keeps their streams, and knows the server's state."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

from jaxserve.config.settings import Config
from jaxserve.doctor import preflight
from jaxserve.errors import EngineCrashError, StartupError
from jaxserve.frontend import logs
from jaxserve.frontend.admission import Admission, Ticket
from jaxserve.frontend.engine_client import EngineClient
from jaxserve.frontend.inputs.grammar_compiler import GrammarCompiler
from jaxserve.frontend.inputs.lora_registry import LoraRegistry
from jaxserve.frontend.inputs.processor import InputProcessor, check_ids
from jaxserve.frontend.inputs.served_model import ServedModel, open_model
from jaxserve.frontend.metrics import Metrics
from jaxserve.frontend.outputs.choice import ChoiceStream
from jaxserve.frontend.outputs.request_stream import RequestStream
from jaxserve.frontend.outputs.write_scheduler import WriteScheduler
from jaxserve.ipc.messages import LoraAdapter, Ready
from jaxserve.parsers.tools.grammar import outline
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve.supervisor.supervisor import Supervisor
from jaxserve.threads import off_loop_if_long, on_daemon_thread, on_heavy_thread
from jaxserve.tokenizer import detokenizer
from jaxserve_client import __version__, checks
from jaxserve_client.checks import invalid
from jaxserve_client.errors import ModelNotFoundError, UnavailableError
from jaxserve_client.keywords import PromptOptions
from jaxserve_client.replies import ModelInfo
from jaxserve_client.requests import Chat, CheckedPrompt, Request

log = logging.getLogger("jaxserve")

T = TypeVar("T")
State = Literal["starting", "ready", "recovering", "draining", "failed", "closed"]

OPEN: tuple[State, ...] = ("ready", "recovering")  # New requests are taken.
SERVING: tuple[State, ...] = (*OPEN, "draining")

TICK_SECONDS = 2.5  # A paused stream gets a keep-alive at every second tick.
_HEAVY_CHARACTERS = 2**20
_CHARACTERS_A_MESSAGE = 1000  # To render a message or a call takes about as long as to tokenize so many.


class Frontend:
    """Lives on one event loop."""

    def __init__(self, config: Config) -> None:
        config.require_model()
        if config.node_rank:
            raise StartupError(
                f"only rank 0 takes requests, not rank {config.node_rank}", "jaxserve serve on this host"
            )
        self.config = config
        self.stopping = False
        self.state: State = "starting"
        self.cause: str | None = None  # Of the last death, while no engine has followed it. Anyone may see it.
        self.failure: EngineCrashError | None = None
        self.metrics = Metrics(config)
        self._supervisor = Supervisor(config, self._on_death)
        self._traffic = EngineClient(self._supervisor.send, self.metrics)
        self.metrics.adapters_in_use = self._traffic.adapters_in_use
        self._admission = Admission(config.max_num_queued_reqs)
        self._waker, self._grammars = WriteScheduler(), GrammarCompiler()
        self._model: ServedModel
        self._ready: Ready
        self._orders: InputProcessor
        self._tasks: list[asyncio.Task[None]] = []
        self._listeners: list[Callable[[State], None]] = []
        self._host_leaving = asyncio.Event()
        self._refusals = logs.RefusalLog()
        self._still_sending: list[Callable[[], bool]] = []

    async def start(self) -> None:
        """Raises StartupError, and then leaves no process behind."""
        try:
            await self._supervisor.spawn()
            await self._supervisor.admit_hosts(
                await preflight.check_gpus(self._supervisor.config), self._host_leaving.set
            )
            self._tasks = [asyncio.create_task(self._let_hosts_go())]
            self._model = model = await on_daemon_thread(partial(open_model, self.config))
            checkpoint = await on_daemon_thread(model.facts) if self.config.nnodes > 1 else {}
            ready = await self._supervisor.start(model.model_config, model.tensors, checkpoint)
        except BaseException as error:
            await self._supervisor.stop(error if isinstance(error, StartupError) else None)
            await self.close()
            raise
        self._orders = InputProcessor(self._model, ready.max_length, self.config.max_logprobs, self.config.seed)
        chores = [self._keep_engine(), self._tick()]
        chores += [] if self.config.disable_log_stats else [logs.log_load(self.metrics)]
        self._tasks += map(asyncio.create_task, chores)
        self._on_ready(ready)

    def on_state(self, listener: Callable[[State], None]) -> None:
        self._listeners.append(listener)

    def on_drain_wait_for(self, is_sending: Callable[[], bool]) -> None:
        """A reply is not finished until its last byte has left, which only the API that sends it knows."""
        self._still_sending.append(is_sending)

    def log_refusal(self, request_id: str, call: str, status: str, error: Exception) -> None:
        if not self.config.disable_log_requests:
            self._refusals.add(request_id, call, status, getattr(error, "param", None))

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and gives the open ones this long to finish, on a new engine if need be."""
        self.stopping = True
        await self._drain(seconds, lambda: any(is_sending() for is_sending in self._still_sending))

    async def _drain(self, seconds: float, is_sending: Callable[[], bool] = lambda: False) -> None:
        if self.state in OPEN:
            self._enter("draining")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while (self._admission.tickets or is_sending()) and self.state == "draining":
                    await asyncio.sleep(0.05)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._refusals.sum_up()
        await self._shut()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @contextlib.asynccontextmanager
    async def generate(
        self,
        request: Request,
        hang_up: Callable[[], object] | None = None,
        waker: WriteScheduler | None = None,
        api_key: int = 0,
    ) -> AsyncIterator[RequestStream]:
        """Entering refuses the request or starts all of it. Leaving takes what is left of it out of the engine.

        A door that streams the reply gives `hang_up`, which ends the call. Its chunks then include keep-alives.
        `api_key` is the number of the client's key.
        """
        arrived, params = time.monotonic(), request.sampling
        self._check_state(OPEN)
        adapter = self.check_model(request.model)
        count, limit = len(request.prompts) * (params.best_of or params.n), self.config.max_num_queued_reqs
        if count > limit:
            name = "prompt" if len(request.prompts) > limit else "n"
            raise invalid(name, f"makes {count} choices in all, but --max-num-queued-reqs is {limit}")
        with self._admission.admit(Ticket(count, request.request_id, hang_up)) as ticket:
            generation = ticket.generation = await self._prepare(request, adapter, waker or self._waker, api_key)
            self._check_state(SERVING)
            self._traffic.add(generation, arrived)
            try:
                if ticket.aborted:
                    self._traffic.abort(generation)
                yield generation
                self.metrics.on_answered(max(len(stream.tokens) for stream in generation.streams))
            finally:
                self._traffic.abort(generation)
                if not self.config.disable_log_requests:
                    logs.log_request(generation, time.monotonic() - arrived)

    def abort(self, request_id: str) -> None:
        for ticket in self._admission.tickets:
            if ticket.request_id == request_id:
                ticket.aborted = True
                if ticket.generation:
                    self._traffic.abort(ticket.generation)

    @property
    def adapters(self) -> LoraRegistry:
        self._check_state(SERVING)
        return self._model.adapters

    def check_model(self, name: str | None) -> LoraAdapter | None:
        """Returns the adapter that has this name, if it is not the model's own."""
        if not name or name in self.config.model_names:
            return None
        if named := self.adapters.named.get(name):
            return named.adapter
        served = ", ".join([*self.config.model_names, *self.adapters.named][:20])
        raise ModelNotFoundError(f"the model {name[:200]!r} does not exist; this server has {served}")

    async def tokenize(self, prompt: CheckedPrompt, options: PromptOptions) -> list[int]:
        self._check_state(SERVING)
        with self._admission.admit(Ticket(1)):
            return await self._tokenizing([prompt], options, partial(self._model.encode, prompt, options))

    async def detokenize(self, token_ids: Any, *, skip_special_tokens: bool, name: str = "token_ids") -> str:
        """Checks the ids too, which for a long list is work of its own."""

        def work() -> str:
            ids = checks.token_ids(name, token_ids)
            check_ids(name, ids, self._model.model_config.vocab)
            return detokenizer.decode(self._model.tokenizer, ids, skip_special_tokens=skip_special_tokens)

        self._check_state(SERVING)
        return await off_loop_if_long(len(token_ids) if isinstance(token_ids, Sequence) else 0, work)

    def pieces(self, token_ids: Sequence[int]) -> list[bytes]:
        return [self._model.tokenizer.pieces.get(token, b"") for token in token_ids]

    def model_info(self) -> ModelInfo:
        self._check_state(SERVING)
        return ModelInfo(
            names=[*self.config.model_names, *self.adapters.named],
            max_model_len=self._ready.max_length,
            vocab_size=self._model.model_config.vocab,
            dtype=self._ready.dtype,
            device=self._ready.device,
            tensor_parallel_size=self.config.tensor_parallel_size,
            attention_backend=self._ready.attention_backend,
            kv_cache_tokens=self._ready.kv_tokens,
            version=__version__,
            pipeline_parallel_size=self.config.pipeline_parallel_size,
            nnodes=self.config.nnodes,
            adapters=list(self.adapters.named),
        )

    def _enter(self, state: State) -> None:
        self.state, self.metrics.ready = state, state == "ready"
        for listener in self._listeners:
            listener(state)

    def _check_state(self, allowed: Sequence[State]) -> None:
        if self.state not in allowed:
            raise self._unavailable(f"the server is {self.state}")

    def _unavailable(self, reason: str) -> UnavailableError:
        return UnavailableError(f"the server has failed: {self.cause}" if self.failure else reason)

    async def _prepare(
        self, request: Request, adapter: LoraAdapter | None, waker: WriteScheduler, api_key: int
    ) -> RequestStream:
        model = self._model
        prompts = await self._tokenizing(request.prompts, request.options, partial(self._orders.encode, request))
        calling, tokenizer = model.calling(request, prompts[0]), model.tokenizer
        wanted = outline(request.structure, calling, tokenizer.special)
        grammar = await self._grammars.grammar(wanted, model.vocabulary) if wanted else ""
        groups = self._orders.make(request, prompts, adapter.key if adapter else "", grammar, api_key)
        streams = [[ChoiceStream(order, request.sampling, tokenizer, calling) for order in group] for group in groups]
        for stream, tokens in zip(streams[0], request.resume, strict=False):
            await off_loop_if_long(len(tokens) * len(request.resume), partial(stream.replay, tokens))
        return RequestStream(
            request.request_id or uuid.uuid4().hex,
            streams,
            request.sampling,
            tokenizer,
            waker,
            request.model,
            adapter,
            model.vocabulary if grammar else None,
        )

    async def _tokenizing(self, prompts: Sequence[CheckedPrompt], options: PromptOptions, work: Callable[[], T]) -> T:
        size = sum(map(_characters, prompts)) + len(str((options.chat_template_kwargs, options.tools)))
        messages = sum(map(_messages_and_calls, prompts))
        if size + messages * _CHARACTERS_A_MESSAGE > _HEAVY_CHARACTERS:
            return await on_heavy_thread(work)
        return await off_loop_if_long(size, work)

    async def _keep_engine(self) -> None:
        supervisor, traffic = self._supervisor, self._traffic
        try:
            while True:
                death = await supervisor.watch(traffic.on_report)
                explained = traffic.on_death(death, self._ready.slots)
                self._on_ready(await supervisor.recover(death, made_tokens=traffic.made_tokens, explained=explained))
        except EngineCrashError as error:
            self.failure = error
        except Exception as error:  # With nobody relaying reports, every stream would wait for ever.
            log.exception("the front end failed")
            self.cause = "the front end met a fault"
            self.failure = EngineCrashError(f"{self.cause}: {error!r}", "read the traceback above")
        finally:  # Also when the event loop ends under a model that was never closed.
            await self._shut()

    async def _let_hosts_go(self) -> None:
        """A host that is told to stop takes the engine with it, so the streams finish first. Then it is waited for."""
        while await self._host_leaving.wait():
            await self._drain(self.config.shutdown_timeout)
            self._host_leaving.clear()
            if not self.stopping:
                dismissed = await self._supervisor.dismiss_leavers()
                if self.state == "draining" and not self.stopping:
                    self._enter("recovering" if dismissed or self.cause else "ready")

    def _on_ready(self, ready: Ready) -> None:
        self._ready, self.cause = ready, None
        self.metrics.on_ready(ready, self._supervisor.phase_seconds, safe_mode=self._supervisor.safe_mode)
        self._traffic.on_new_engine(ready)
        if self.state != "draining":
            self._enter("ready")

    def _on_death(self, death: EngineCrash) -> None:
        self.cause = death.cause
        self.metrics.on_death()
        if self.state == "ready":
            self._enter("recovering")

    async def _shut(self) -> None:
        for generation in {live.generation for live in self._traffic.live.values()}:
            self._traffic.fail(generation, self._unavailable("the server shut down before the reply was complete"))
        self._enter("failed" if self.failure else "closed")
        await self._supervisor.stop(self.failure)
        await self._grammars.close()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._admission.tick()
            self._traffic.forget_adapters(but={each.adapter.key for each in self._model.adapters.named.values()})


def _messages_and_calls(prompt: CheckedPrompt) -> int:
    return sum(1 + len(turn.tool_calls) for turn in prompt.messages) if isinstance(prompt, Chat) else 0


def _characters(prompt: CheckedPrompt) -> int:
    if isinstance(prompt, Chat):
        calls = sum(100 + len(call.arguments) for turn in prompt.messages for call in turn.tool_calls)
        texts = (text for turn in prompt.messages for text in vars(turn).values() if isinstance(text, str))
        return calls + sum(20 + len(text) for text in texts)
    return 20 + len(prompt) if isinstance(prompt, str) else 0
