"""The one front end behind every door: it admits requests, keeps their streams, and knows the server's state."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

from jaxserve.config import Config
from jaxserve.frontend import detokenizer
from jaxserve.frontend.generation import Generation
from jaxserve.frontend.metrics import Metrics
from jaxserve.frontend.orders import Orders, check_ids
from jaxserve.frontend.served_model import ServedModel, open_model
from jaxserve.frontend.stream import Stream
from jaxserve.frontend.threads import off_loop_if_long, on_daemon_thread
from jaxserve.frontend.traffic import Traffic
from jaxserve.messages import Ready
from jaxserve.supervisor.supervisor import Supervisor
from jaxserve_client import __version__, checks
from jaxserve_client.checks import invalid
from jaxserve_client.errors import ModelNotFoundError, OverloadedError, UnavailableError
from jaxserve_client.keywords import PromptOptions
from jaxserve_client.replies import ModelInfo
from jaxserve_client.requests import Chat, CheckedPrompt, Request

log = logging.getLogger("jaxserve")

State = Literal["starting", "ready", "draining", "failed", "closed"]

LOG_LOAD_SECONDS = 5


class Frontend:
    """Lives on one event loop."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.state: State = "starting"
        self.failure: str | None = None
        self.metrics = Metrics(config)
        self._supervisor = Supervisor(config)
        self._traffic = Traffic(self._supervisor.send, self.metrics)
        self._model: ServedModel
        self._ready: Ready
        self._orders: Orders
        self._tasks: list[asyncio.Task[None]] = []
        self._open = 0  # Choices being tokenized, in the engine, or not yet read to their end.
        self._tokenizing: dict[object, str | None] = {}  # The ids of requests on their way in. Aborting removes one.
        self._listeners: list[Callable[[State], None]] = []

    async def start(self) -> None:
        """Raises StartupError, and then leaves no process behind."""
        try:
            await self._supervisor.spawn()
            self._model = await on_daemon_thread(partial(open_model, self.config))
            self._ready = await self._supervisor.start(self._model.architecture, self._model.folder)
        except BaseException:
            await self.close()
            raise
        self._orders = Orders(self._model, self._ready.max_length, self.config.max_logprobs, self.config.seed)
        self.metrics.on_ready(self._ready, self._supervisor.stage_seconds)
        self._tasks = [asyncio.create_task(self._watch()), asyncio.create_task(self._log_load())]
        self._enter("ready")

    def on_state(self, listener: Callable[[State], None]) -> None:
        self._listeners.append(listener)

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and gives the open ones this long to finish."""
        if self.state == "ready":
            self._enter("draining")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._open and self.state == "draining":
                    await asyncio.sleep(0.05)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._shut()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @contextlib.asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[Generation]:
        """Entering refuses the request or starts all of it. Leaving takes what is left of it out of the engine."""
        arrived, params = time.monotonic(), request.sampling
        self._check_state("ready")
        self.check_model(request.model)
        count, limit = len(request.prompts) * (params.best_of or params.n), self.config.max_num_queued_reqs
        if count > limit:
            name = "prompt" if len(request.prompts) > limit else "n"
            raise invalid(name, f"makes {count} choices in all, but --max-num-queued-reqs is {limit}")
        with self._places_in_queue(count):
            ticket = object()
            self._tokenizing[ticket] = request.request_id
            try:
                prompts = await self._encode(request.prompts, request.options)
            finally:
                aborted = self._tokenizing.pop(ticket, ticket) is ticket
            self._check_state("ready", "draining")
            tokenizer = self._model.tokenizer
            streams = [
                [Stream(order, params, tokenizer) for order in group] for group in self._orders.make(request, prompts)
            ]
            generation = Generation(request.request_id or uuid.uuid4().hex, streams, params, tokenizer)
            self._traffic.add(generation, arrived)
            try:
                if aborted:
                    self._traffic.abort(generation)
                yield generation
                self.metrics.on_answered(max(len(stream.tokens) for stream in generation.streams))
            finally:
                self._traffic.abort(generation)
                if not self.config.disable_log_requests:
                    _log_request(generation, time.monotonic() - arrived)

    def abort(self, request_id: str) -> None:
        self._tokenizing = {ticket: name for ticket, name in self._tokenizing.items() if name != request_id}
        for generation in {live.generation for live in self._traffic.live.values() if live.generation.id == request_id}:
            self._traffic.abort(generation)

    def check_model(self, name: str | None) -> None:
        if name and name not in self.config.model_names:
            served = ", ".join(self.config.model_names)
            raise ModelNotFoundError(f"the model {name[:200]!r} does not exist; this server has {served}")

    async def tokenize(self, prompt: CheckedPrompt, options: PromptOptions) -> list[int]:
        self._check_state("ready", "draining")
        with self._places_in_queue(1):
            return (await self._encode([prompt], options))[0]

    async def detokenize(self, token_ids: Any, *, skip_special_tokens: bool, name: str = "token_ids") -> str:
        """Checks the ids too, which for a long list is work of its own."""

        def work() -> str:
            ids = checks.token_ids(name, token_ids)
            check_ids(name, ids, self._model.architecture.vocab)
            return detokenizer.decode(self._model.tokenizer, ids, skip_special_tokens=skip_special_tokens)

        self._check_state("ready", "draining")
        return await off_loop_if_long(len(token_ids) if isinstance(token_ids, Sequence) else 0, work)

    def pieces(self, token_ids: Sequence[int]) -> list[bytes]:
        return [self._model.tokenizer.pieces.get(token, b"") for token in token_ids]

    def model_info(self) -> ModelInfo:
        self._check_state("ready", "draining")
        return ModelInfo(
            names=list(self.config.model_names),
            max_model_len=self._ready.max_length,
            vocab_size=self._model.architecture.vocab,
            dtype=self._ready.dtype,
            device=self._ready.device,
            tensor_parallel_size=self._ready.devices,
            attention_backend=self._ready.attention_backend,
            kv_cache_tokens=self._ready.kv_tokens,
            version=__version__,
        )

    def _enter(self, state: State) -> None:
        self.state, self.metrics.ready = state, state == "ready"
        for listener in self._listeners:
            listener(state)

    def _check_state(self, *allowed: State) -> None:
        if self.state not in allowed:
            raise UnavailableError(self.failure or f"the server is {self.state}")

    @contextlib.contextmanager
    def _places_in_queue(self, count: int) -> Iterator[None]:
        limit = self.config.max_num_queued_reqs
        if self._open + count > limit:
            raise OverloadedError(f"{self._open} requests are open, and --max-num-queued-reqs is {limit}")
        self._open += count
        try:
            yield
        finally:
            self._open -= count

    async def _encode(self, prompts: Sequence[CheckedPrompt], options: PromptOptions) -> list[list[int]]:
        size = sum(map(_characters, prompts)) + len(str(options.chat_template_kwargs))
        return await off_loop_if_long(size, lambda: [self._model.encode(prompt, options) for prompt in prompts])

    async def _watch(self) -> None:
        try:
            self.failure = await self._supervisor.watch(self._traffic.on_report, busy=lambda: bool(self._traffic.live))
        except Exception as error:  # With nobody relaying reports, every stream would wait for ever.
            log.exception("the front end failed")
            self.failure = f"the front end failed: {error!r}"
        finally:  # Also when the event loop ends under a model that was never closed.
            await self._shut()

    async def _shut(self) -> None:
        self._fail_streams(self.failure or "the server shut down before the reply was complete")
        self._enter("failed" if self.failure else "closed")
        await self._supervisor.stop()

    def _fail_streams(self, cause: str) -> None:
        for generation in {live.generation for live in self._traffic.live.values()}:
            self._traffic.fail(generation, UnavailableError(cause))

    async def _log_load(self) -> None:
        metrics = self.metrics
        while not self.config.disable_log_stats:
            since, prompt, generated = time.monotonic(), metrics.prompt_tokens, metrics.generated_tokens
            await asyncio.sleep(LOG_LOAD_SECONDS)
            if self._traffic.live or metrics.generated_tokens > generated:
                seconds = time.monotonic() - since
                log.info(
                    "load: %.0f prompt and %.0f output tokens/s, %d running, %d waiting, KV %.0f%%, %d pre-empted",
                    *((metrics.prompt_tokens - prompt) / seconds, (metrics.generated_tokens - generated) / seconds),
                    *(metrics.load.running, metrics.load.waiting, 100 * metrics.kv_usage, metrics.load.preemptions),
                )


def _characters(prompt: CheckedPrompt) -> int:
    if isinstance(prompt, Chat):
        return sum(20 + len(message.role) + len(message.content) + len(message.name) for message in prompt.messages)
    return 20 + len(prompt) if isinstance(prompt, str) else 0


def _log_request(generation: Generation, seconds: float) -> None:
    """Never with any of its text."""
    usage, made = generation.usage, sum(len(stream.tokens) for stream in generation.streams)
    ending = generation.error or "/".join(sorted({str(stream.finish_reason) for stream in generation.streams}))
    log.info(
        "request %s: %d prompt tokens (%d cached), %d generated, %.2f s, %s",
        *(generation.id, usage.prompt_tokens, usage.cached_tokens, made, seconds, ending),
    )
