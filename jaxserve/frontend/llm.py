"""A model inside the caller's program: the server's front end and engine, with no ports."""

import asyncio
import concurrent.futures
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Coroutine, Generator, Sequence
from typing import Any, Self, TypeVar

from jaxserve.config.file import read_config_file
from jaxserve.config.settings import SETTINGS, Config, parse_settings
from jaxserve.errors import StartupError
from jaxserve.frontend.frontend import Frontend
from jaxserve_client import checks
from jaxserve_client.calls import AsyncCalls, Calls
from jaxserve_client.errors import DeadlineExceededError, UnavailableError
from jaxserve_client.replies import Chunk, ModelInfo
from jaxserve_client.requests import Prompt, Request, checked_options, checked_prompt

T = TypeVar("T")
Location = str | os.PathLike[str]


class AsyncLLM(AsyncCalls):
    """Takes the flags of `jaxserve serve` as keywords. It starts on `async with`, or else on its first call."""

    def __init__(self, model: Location | None = None, *, config: Location | None = None, **settings: Any) -> None:
        given = parse_settings({"model": model, **settings}, str)
        if listening := [name for name in given if SETTINGS[name].metadata["group"] == "listening"]:
            raise StartupError(f"an embedded model listens on nothing, so {min(listening)} has no use", "leave it out")
        self._frontend = Frontend(Config(**(read_config_file(config) if config else {}) | given))
        self._starting: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        try:
            await self._started()
        except BaseException:
            await self.close()
            raise
        return self

    async def _started(self) -> Frontend:
        if self._starting is None:
            if self._frontend.state == "closed":
                raise UnavailableError("this model is closed")
            self._starting = asyncio.create_task(self._frontend.start())
        elif self._starting.get_loop() is not asyncio.get_running_loop():
            raise UnavailableError("an AsyncLLM works only on the event loop that started it")
        await asyncio.wait([self._starting])  # Unlike awaiting the task, this lets one caller give up alone.
        if self._starting.cancelled():
            raise UnavailableError("this model is closed")
        self._starting.result()
        return self._frontend

    async def _stream(self, request: Request, timeout: float | None) -> AsyncGenerator[Chunk, None]:
        frontend = await self._started()
        deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
        async with frontend.generate(request) as chunks:
            while True:
                try:
                    async with asyncio.timeout_at(deadline):
                        chunk = await anext(chunks, None)
                except TimeoutError:
                    raise DeadlineExceededError(f"the reply took more than {timeout:g} s") from None
                if chunk is None:
                    return
                yield chunk

    async def abort(self, request_id: str) -> None:
        """Ends the running requests that were given this `request_id`, with the finish reason "abort"."""
        (await self._started()).abort(request_id)

    async def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        return await (await self._started()).tokenize(checked_prompt(prompt), checked_options(options))

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return await (await self._started()).detokenize(token_ids, skip_special_tokens=skip_special_tokens)

    async def model_info(self) -> ModelInfo:
        return (await self._started()).model_info()

    async def load_adapter(self, name: str, path: str | os.PathLike[str], *, replace: bool = False) -> None:
        """`path` is a folder within `lora_folder`."""
        await (await self._started()).adapters.load(checks.text("name", name), os.fspath(path), replace=replace)

    async def unload_adapter(self, name: str) -> None:
        (await self._started()).adapters.unload(checks.text("name", name))

    async def close(self) -> None:
        if self._frontend.state == "closed" and self._starting and self._starting.get_loop().is_closed():
            return
        if self._starting and self._starting.cancel():
            await asyncio.wait([self._starting])
        await self._frontend.close()


class LLM(Calls):
    """Takes the flags of `jaxserve serve` as keywords, and is ready when it returns. Many threads may share one."""

    def __init__(self, model: Location | None = None, *, config: Location | None = None, **settings: Any) -> None:
        self._inner = AsyncLLM(model, config=config, **settings)
        # A loop of its own, so that it works where one is already running, as in a notebook.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=_run_loop, args=(self._loop, self._inner), name="jaxserve", daemon=True)
        self._thread.start()
        self._closing = threading.RLock()
        self._stop = weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)
        try:
            self._call(self._inner.__aenter__())
        except BaseException:
            self.close()
            raise

    def _submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        with self._closing:  # Work that reached the loop after its end would never be answered.
            if not self._stop.alive:
                work.close()
                raise UnavailableError("this model is closed")
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        future = self._submit(work)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise UnavailableError("this model is closed") from None
        finally:
            future.cancel()  # After Ctrl-C the work is still running.

    def _stream(self, request: Request, timeout: float | None) -> Generator[Chunk, None, None]:
        chunks = self._inner._stream(request, timeout)  # When this is dropped, its loop closes it.
        while chunk := self._call(_next(chunks)):
            yield chunk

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

    def close(self) -> None:
        with self._closing:
            self._stop()
        self._thread.join()


async def _next(chunks: AsyncGenerator[Chunk, None]) -> Chunk | None:
    return await anext(chunks, None)


def _run_loop(loop: asyncio.AbstractEventLoop, model: AsyncLLM) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # On leaving, it cancels what still waits.
        runner.get_loop().run_forever()
        runner.run(model.close())
