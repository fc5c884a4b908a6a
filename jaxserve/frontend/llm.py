"""Runs a model inside the caller's program, as `LLM` or `AsyncLLM`: the front end and engine, with no ports."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
import uuid
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Generator, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar

from jaxserve.config.keywords import read_keywords
from jaxserve.frontend.frontend import Frontend
from jaxserve.frontend.reporting import log_setup
from jaxserve.frontend.reporting.request_record import RequestRecord
from jaxserve_client import checks
from jaxserve_client.calls import AsyncCalls, Calls
from jaxserve_client.embeddings import in_batches
from jaxserve_client.errors import DeadlineExceededError, UnavailableError
from jaxserve_client.list_call import ListCall
from jaxserve_client.replies import Chunk, ModelInfo, Reply
from jaxserve_client.requests import CheckedRequest, Prompt, checked_options, checked_prompt

T = TypeVar("T")
Location = str | os.PathLike[str]


class AsyncLLM(AsyncCalls):
    """An embedded model for asyncio code. It takes the flags of `jaxserve serve` as keywords.

    It starts on `async with`, or else on its first call.
    """

    def __init__(self, model: Location | None = None, *, config: Location | None = None, **settings: Any) -> None:
        given = read_keywords({"model": model, **settings}, config)
        full_config = given.to_config()
        if "log_level" in given.values or "log_format" in given.values:
            log_setup.configure_embedded(full_config.log_level, given.values.get("log_format"))
        self._frontend = Frontend(full_config, waits_for_room=True)
        self._list_calls: set[ListCall] = set()
        self._start_task: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        try:
            await self._ensure_started()
        except BaseException:
            await self.close()
            raise
        return self

    async def _ensure_started(self) -> Frontend:
        """Returns the front end once it has started. The first call starts it."""
        if self._start_task is None:
            if self._frontend.state == "closed":
                raise UnavailableError("this model is closed")
            self._start_task = asyncio.create_task(self._frontend.start())
        elif self._start_task.get_loop() is not asyncio.get_running_loop():
            raise UnavailableError("an AsyncLLM works only on the event loop that started it")
        # Unlike awaiting the task, this does not cancel the start when one caller is cancelled.
        if not self._start_task.done():
            await asyncio.wait([self._start_task])
        if self._start_task.cancelled():
            raise UnavailableError("this model is closed")
        self._start_task.result()
        return self._frontend

    async def _stream(
        self, request: CheckedRequest, timeout: float | None, list_call: ListCall | None = None
    ) -> AsyncGenerator[Chunk, None]:
        frontend = await self._ensure_started()
        deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
        record = _new_record(request, "generate")
        with frontend.reporter.reporting(record):
            async with contextlib.AsyncExitStack() as stack:
                try:
                    async with asyncio.timeout_at(deadline):  # It may wait for room, or for an update of the weights.
                        chunks = await stack.enter_async_context(frontend.generate(request, record))
                    if list_call:
                        list_call.on_accepted(chunks.choices[0].seed)
                    while chunk := await _next_chunk(chunks, deadline):
                        yield chunk
                except TimeoutError:
                    raise DeadlineExceededError(f"the reply took more than {timeout:g} s") from None

    async def _generate_list(self, call: ListCall) -> list[Reply]:
        self._list_calls.add(call)
        try:
            frontend = await self._ensure_started()
            open_stream = partial(self._stream, timeout=None, list_call=call)
            return await call.run(open_stream, check=partial(frontend.check_each_prompt, call.request))
        finally:
            self._list_calls.remove(call)

    async def _embed(self, request: CheckedRequest) -> list[list[float]]:
        frontend = await self._ensure_started()
        vectors = []
        for batch in in_batches(request, frontend.config.max_num_queued_reqs):
            record = _new_record(request, "embed")
            with frontend.reporter.reporting(record):
                embeddings = await frontend.embed(batch, record)
            vectors += embeddings.vectors.tolist()
        return vectors

    async def abort(self, request_id: str) -> None:
        """Ends the requests and lists that were given this `request_id`, with the finish reason "abort"."""
        frontend = await self._ensure_started()
        for call in self._list_calls:
            if call.request.request_id == request_id:
                call.abort()
        frontend.abort(request_id)

    async def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        frontend = await self._ensure_started()
        return await frontend.tokenize(checked_prompt(prompt), checked_options(options))

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        frontend = await self._ensure_started()
        return await frontend.detokenize(token_ids, skip_special_tokens=skip_special_tokens)

    async def model_info(self) -> ModelInfo:
        frontend = await self._ensure_started()
        return frontend.model_info()

    async def load_adapter(self, name: str, path: str | os.PathLike[str], *, replace: bool = False) -> None:
        """Loads a LoRA adapter from `path`, which is a folder within `lora_folder`."""
        frontend = await self._ensure_started()
        await frontend.adapters.load(checks.text("name", name), os.fspath(path), replace=replace)

    async def unload_adapter(self, name: str) -> None:
        frontend = await self._ensure_started()
        frontend.adapters.unload(checks.text("name", name))

    async def update_weights(self, weights: Mapping[str, Any]) -> None:
        """Replaces tensors, by their names in the checkpoint, with NumPy or JAX arrays. See docs/training.md.

        It waits for the running requests, and holds new ones. After a wrong name, shape or type, nothing has changed.
        """
        frontend = await self._ensure_started()
        await frontend.training.update_weights(weights)

    async def sleep(self) -> None:
        """Frees the devices' memory, once the running requests have finished."""
        frontend = await self._ensure_started()
        await frontend.training.sleep()

    async def wake_up(self) -> None:
        """Takes the devices' memory back. If it raises StartupError, the model is still asleep."""
        frontend = await self._ensure_started()
        await frontend.training.wake_up()

    async def reset_prefix_cache(self) -> None:
        """Makes later requests find nothing that earlier ones have cached."""
        frontend = await self._ensure_started()
        frontend.training.reset_prefix_cache()

    async def close(self) -> None:
        if self._frontend.state == "closed" and self._start_task and self._start_task.get_loop().is_closed():
            return  # The model was shut down when its event loop ended.
        if self._start_task and self._start_task.cancel():
            await asyncio.wait([self._start_task])
        await self._frontend.close()
        await self._frontend.reporter.close()


class LLM(Calls):
    """An embedded model for blocking code. It takes the flags of `jaxserve serve` as keywords.

    It is ready when the constructor returns, and many threads may share one.
    """

    def __init__(self, model: Location | None = None, *, config: Location | None = None, **settings: Any) -> None:
        self._inner = AsyncLLM(model, config=config, **settings)
        # It has its own event loop, so that it works where one is already running, as in a notebook.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=_run_loop, args=(self._loop, self._inner), name="jaxserve", daemon=True)
        self._thread.start()
        self._close_lock = threading.RLock()
        # The loop stops on `close`, or when this object is garbage collected.
        self._stop_loop = weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)
        try:
            self._call(self._inner.__aenter__())
        except BaseException:
            self.close()
            raise

    def _submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        with self._close_lock:  # Work that reached the loop after it stopped would never be answered.
            if not self._stop_loop.alive:
                work.close()
                raise UnavailableError("this model is closed")
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine on the model's loop, and waits for its result."""
        future = self._submit(work)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise UnavailableError("this model is closed") from None
        finally:
            future.cancel()  # After Ctrl-C the work is still running.

    def _stream(self, request: CheckedRequest, timeout: float | None) -> Generator[Chunk, None, None]:
        # If the caller drops this generator, the event loop closes `chunks`, which aborts the request.
        chunks = self._inner._stream(request, timeout)
        while chunk := self._call(_next_chunk(chunks)):
            yield chunk

    def _generate_list(self, call: ListCall) -> list[Reply]:
        return self._call(self._inner._generate_list(call))

    def _embed(self, request: CheckedRequest) -> list[list[float]]:
        return self._call(self._inner._embed(request))

    def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        return self._call(self._inner.tokenize(prompt, **options))

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return self._call(self._inner.detokenize(token_ids, skip_special_tokens=skip_special_tokens))

    def model_info(self) -> ModelInfo:
        return self._call(self._inner.model_info())

    def load_adapter(self, name: str, path: str | os.PathLike[str], *, replace: bool = False) -> None:
        self._call(self._inner.load_adapter(name, path, replace=replace))

    def unload_adapter(self, name: str) -> None:
        self._call(self._inner.unload_adapter(name))

    def update_weights(self, weights: Mapping[str, Any]) -> None:
        self._call(self._inner.update_weights(weights))

    def sleep(self) -> None:
        self._call(self._inner.sleep())

    def wake_up(self) -> None:
        self._call(self._inner.wake_up())

    def reset_prefix_cache(self) -> None:
        self._call(self._inner.reset_prefix_cache())

    def close(self) -> None:
        with self._close_lock:
            self._stop_loop()
        self._thread.join()


def _new_record(request: CheckedRequest, call: str) -> RequestRecord:
    return RequestRecord(request.request_id or uuid.uuid4().hex, call, request.headers, is_inference=True)


async def _next_chunk(chunks: AsyncIterator[Chunk], deadline: float | None = None) -> Chunk | None:
    if deadline is None:
        return await anext(chunks, None)
    async with asyncio.timeout_at(deadline):
        return await anext(chunks, None)


def _run_loop(loop: asyncio.AbstractEventLoop, model: AsyncLLM) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # On exit, the runner cancels the remaining tasks.
        runner.get_loop().run_forever()
        runner.run(model.close())
