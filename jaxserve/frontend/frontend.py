"""The one front end behind every door: it admits requests, keeps their streams, and knows the server's state."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import logging
import random
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from functools import partial
from typing import Literal, TypeVar

from jaxserve.config import Config
from jaxserve.frontend import detokenizer
from jaxserve.frontend.orders import check_ids, make_order
from jaxserve.frontend.served_model import ServedModel, open_model
from jaxserve.frontend.stream import Stream
from jaxserve.messages import Abort, Load, Ready, Report
from jaxserve.supervisor.supervisor import Supervisor
from jaxserve_client import __version__
from jaxserve_client.errors import ModelNotFoundError, OverloadedError, UnavailableError
from jaxserve_client.replies import Chunk, ModelInfo
from jaxserve_client.requests import Chat, CheckedPrompt, Request

log = logging.getLogger("jaxserve")

T = TypeVar("T")
State = Literal["starting", "ready", "draining", "failed", "closed"]

_SHORT = 2000  # Characters or tokens that take less time to work through than to hand to a thread.


class Frontend:
    """Lives on one event loop."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.state: State = "starting"
        self.failure: str | None = None
        self.load = Load()
        self._supervisor = Supervisor(config)
        self._model: ServedModel
        self._ready: Ready
        self._watcher: asyncio.Task[None] | None = None
        self._streams: dict[int, Stream] = {}  # Those that the engine still works on.
        self._open = 0  # Also those being tokenized, and those whose reader has yet to reach the end.
        self._ids = itertools.count()
        self._seeds = random.Random(config.seed)
        self._listeners: list[Callable[[State], None]] = []

    async def start(self) -> None:
        """Raises StartupError, and then leaves no process behind."""
        try:
            await self._supervisor.spawn()
            self._model = await _on_daemon_thread(partial(open_model, self.config))
            self._ready = await self._supervisor.start(self._model.architecture, self._model.folder)
        except BaseException:
            await self.close()
            raise
        self._watcher = asyncio.create_task(self._watch())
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
        if self._watcher:
            self._watcher.cancel()
        if self.state != "failed":
            self._enter("closed")
        self._fail_streams("the server shut down before the reply was complete")
        await self._supervisor.stop()

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Closing the generator, or cancelling its reader, takes the request out of the engine."""
        self._check_state("ready")
        if request.model is not None and request.model not in self.config.model_names:
            served = ", ".join(self.config.model_names)
            raise ModelNotFoundError(f"there is no model {request.model[:200]!r}; this server has {served}")
        request_id = next(self._ids)
        with self._place_in_queue():
            prompt = await self._encode(request.prompt)
            self._check_state("ready", "draining")
            order = make_order(request_id, prompt, request.sampling, self._model, self._ready.max_length, self._seeds)
            stream = self._streams[request_id] = Stream(order, request.sampling, self._model.tokenizer)
            self._supervisor.send(stream.order)
            try:
                while not (chunk := await stream.read()).finish_reason:
                    yield chunk
            finally:
                self._drop(request_id)
        yield chunk

    async def tokenize(self, prompt: CheckedPrompt) -> list[int]:
        self._check_state("ready", "draining")
        with self._place_in_queue():
            return await self._encode(prompt)

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        self._check_state("ready", "draining")
        check_ids("token_ids", token_ids, self._model.architecture.vocab)
        work = partial(detokenizer.decode, self._model.tokenizer, token_ids, skip_special_tokens=skip_special_tokens)
        with self._place_in_queue():
            return work() if len(token_ids) < _SHORT else await asyncio.to_thread(work)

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
        self.state = state
        for listener in self._listeners:
            listener(state)

    def _check_state(self, *allowed: State) -> None:
        if self.state not in allowed:
            raise UnavailableError(self.failure or f"the server is {self.state}")

    @contextlib.contextmanager
    def _place_in_queue(self) -> Iterator[None]:
        if self._open >= self.config.max_num_queued_reqs:
            raise OverloadedError(f"{self._open} requests are open, which is all that --max-num-queued-reqs allows")
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    async def _encode(self, prompt: CheckedPrompt) -> list[int]:
        if isinstance(prompt, Chat):
            size = sum(len(message.role) + len(message.content) + 20 for message in prompt.messages)
        else:
            size = len(prompt) if isinstance(prompt, str) else 0
        return self._model.encode(prompt) if size < _SHORT else await asyncio.to_thread(self._model.encode, prompt)

    def _drop(self, request_id: int) -> None:
        if self._streams.pop(request_id, None):
            self._supervisor.send(Abort(request_id))

    def _on_report(self, report: Report) -> None:
        self.load = report.load
        for request_id, token in zip(report.ids, report.tokens, strict=True):
            if stream := self._streams.get(request_id):
                stream.cached_tokens = report.cached.get(request_id, stream.cached_tokens)
                stream.push(token)
                if stream.ended:
                    self._drop(request_id)

    async def _watch(self) -> None:
        try:
            self.failure = await self._supervisor.watch(self._on_report, busy=lambda: bool(self._streams))
        except Exception as error:  # With nobody relaying reports, every stream would wait for ever.
            log.exception("the front end failed")
            self.failure = f"the front end failed: {error!r}"
        self._fail_streams(self.failure)
        self._enter("failed")
        await self._supervisor.stop()

    def _fail_streams(self, cause: str) -> None:
        while self._streams:
            self._streams.popitem()[1].fail(UnavailableError(cause))


async def _on_daemon_thread(work: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, this does not make an interrupted program wait for a download to end."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
