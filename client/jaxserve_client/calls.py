"""Defines the methods that `Client` shares with `LLM`, and `AsyncClient` with `AsyncLLM`."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from contextlib import aclosing, closing
from typing import Any, TypeVar, overload

from jaxserve_client import checks
from jaxserve_client.embeddings import EmbeddingInput, checked_embedding_request, in_batches, is_one_input, listed
from jaxserve_client.list_call import ListCall
from jaxserve_client.prompt_lists import checked_prompts, is_prompt_list
from jaxserve_client.replies import Chunk, ModelInfo, Reply, join
from jaxserve_client.requests import (
    CheckedRequest,
    Prompt,
    checked_prompt,
    checked_request,
    checked_timeout,
    listed_prompt,
)

Self = TypeVar("Self")


class Calls(ABC):
    """The blocking interface to a model, whether it runs in a server or in this program."""

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **keywords: Any) -> Generator[Chunk, None, None]:
        """Yields the reply as it is generated. Closing or dropping the generator aborts the request.

        A prompt is a string, a list of token ids or a list of chat messages. `timeout` is in seconds, for the whole
        reply. The keywords are vLLM's, such as max_tokens, stop, structured_outputs and tools; docs/api.md lists them.
        """
        request = checked_request([checked_prompt(prompt)], keywords)
        return self._stream(request, checked_timeout(timeout))

    @overload
    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, use_tqdm: bool = True, **keywords: Any
    ) -> Reply: ...

    @overload
    def generate(
        self, prompt: Iterable[Prompt], *, timeout: float | None = None, use_tqdm: bool = True, **keywords: Any
    ) -> list[Reply]: ...

    def generate(
        self, prompt: Prompt | Iterable[Prompt], *, timeout: float | None = None, use_tqdm: bool = True, **keywords: Any
    ) -> Reply | list[Reply]:
        """Returns the whole reply, or for a list of prompts a list of replies, in order.

        It takes the arguments of `stream`. For a list, `timeout` covers the whole call, and `use_tqdm` shows progress.
        """
        prompt = listed_prompt(prompt)
        if is_prompt_list(prompt):
            call = _list_call(prompt, timeout, use_tqdm, keywords)
            return self._generate_list(call) if call else []
        with closing(self.stream(prompt, timeout=timeout, **keywords)) as chunks:
            return join(list(chunks))

    def embed(self, texts: EmbeddingInput | Iterable[EmbeddingInput], **keywords: Any) -> list[Any]:
        """Returns a list of floats for each text or list of token ids, in order. One text alone gets one such list.

        The keywords, such as `dimensions`, are in docs/embeddings.md.
        """
        inputs = listed(texts)
        vectors = []
        for batch in in_batches(checked_embedding_request(inputs, keywords)):
            vectors += self._embed(batch)
        return vectors[0] if is_one_input(inputs) else vectors

    @abstractmethod
    def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        """Returns the token ids that `generate` would use for this prompt."""

    @abstractmethod
    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str: ...

    @abstractmethod
    def model_info(self) -> ModelInfo: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _stream(self, request: CheckedRequest, timeout: float | None) -> Generator[Chunk, None, None]: ...

    @abstractmethod
    def _generate_list(self, call: ListCall) -> list[Reply]: ...

    @abstractmethod
    def _embed(self, request: CheckedRequest) -> list[list[float]]: ...

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncCalls(ABC):
    """The asyncio interface to a model, whether it runs in a server or in this program."""

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **keywords: Any) -> AsyncGenerator[Chunk, None]:
        """Works like `Client.stream`. Cancelling the task that reads the stream also aborts the request."""
        request = checked_request([checked_prompt(prompt)], keywords)
        return self._stream(request, checked_timeout(timeout))

    @overload
    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, use_tqdm: bool = True, **keywords: Any
    ) -> Reply: ...

    @overload
    async def generate(
        self, prompt: Iterable[Prompt], *, timeout: float | None = None, use_tqdm: bool = True, **keywords: Any
    ) -> list[Reply]: ...

    async def generate(
        self, prompt: Prompt | Iterable[Prompt], *, timeout: float | None = None, use_tqdm: bool = True, **keywords: Any
    ) -> Reply | list[Reply]:
        """Works like `Client.generate`. Cancelling the task aborts all of its requests."""
        prompt = listed_prompt(prompt)
        if is_prompt_list(prompt):
            call = _list_call(prompt, timeout, use_tqdm, keywords)
            return await self._generate_list(call) if call else []
        async with aclosing(self.stream(prompt, timeout=timeout, **keywords)) as chunks:
            return join([chunk async for chunk in chunks])

    async def embed(self, texts: EmbeddingInput | Iterable[EmbeddingInput], **keywords: Any) -> list[Any]:
        """Works like `Client.embed`."""
        inputs = listed(texts)
        vectors = []
        for batch in in_batches(checked_embedding_request(inputs, keywords)):
            vectors += await self._embed(batch)
        return vectors[0] if is_one_input(inputs) else vectors

    @abstractmethod
    async def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        """Returns the token ids that `generate` would use for this prompt."""

    @abstractmethod
    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str: ...

    @abstractmethod
    async def model_info(self) -> ModelInfo: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def _stream(self, request: CheckedRequest, timeout: float | None) -> AsyncGenerator[Chunk, None]: ...

    @abstractmethod
    async def _generate_list(self, call: ListCall) -> list[Reply]: ...

    @abstractmethod
    async def _embed(self, request: CheckedRequest) -> list[list[float]]: ...

    async def __aenter__(self: Self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _list_call(
    prompts: Iterable[Prompt], timeout: float | None, use_tqdm: bool, keywords: dict[str, Any]
) -> ListCall | None:
    """Checks the arguments. It returns None if there are no prompts."""
    request = checked_request(checked_prompts(prompts), keywords)
    timeout = checked_timeout(timeout)
    shows_progress = checks.boolean("use_tqdm", use_tqdm)
    if not request.prompts:
        return None
    return ListCall(request, timeout, shows_progress=shows_progress)
