"""Clients of a jaxserve server, over gRPC."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import grpc

from jaxserve_client import checks, wire
from jaxserve_client.calls import AsyncCalls, Calls
from jaxserve_client.errors import UnavailableError
from jaxserve_client.replies import Chunk, ModelInfo
from jaxserve_client.requests import CheckedPrompt, Prompt, Request, checked_options, checked_prompt
from jaxserve_client.v1 import inference_pb2 as pb
from jaxserve_client.v1.inference_pb2_grpc import InferenceServiceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # gRPC's own back-off grows to two minutes, for which a server that has come up would still seem down.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class _Connection:
    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        """`address` is HOST:PORT of the server's gRPC port. Nothing is sent before the first call."""
        if not isinstance(address, str) or address.startswith(("http://", "https://")):
            raise ValueError(
                f"the address must be HOST:PORT of the gRPC port, such as {DEFAULT_ADDRESS}, not {address!r}"
            )
        self.address = address
        self._closed = False

    @contextmanager
    def _typed_errors(self) -> Iterator[None]:
        if self._closed:
            raise UnavailableError("this client is closed")
        try:
            yield
        except grpc.RpcError as error:
            raise wire.decode_error(error, self.address) from None
        except asyncio.CancelledError:
            if self._closed:  # Closing a channel cancels its calls, though nobody cancelled the tasks that read them.
                raise UnavailableError("this client is closed") from None
            raise


def _tokenize_request(prompt: CheckedPrompt, options: dict[str, Any]) -> pb.TokenizeRequest:
    return pb.TokenizeRequest(**wire.encode_prompt(prompt, checked_options(options)))


def _detokenize_request(token_ids: Sequence[int], skip_special_tokens: bool) -> pb.DetokenizeRequest:
    return pb.DetokenizeRequest(
        token_ids=checks.token_ids("token_ids", token_ids), skip_special_tokens=skip_special_tokens
    )


class Client(_Connection, Calls):
    """A blocking client. Many threads may share one."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        super().__init__(address)
        self._channel = grpc.insecure_channel(address, _OPTIONS)
        self._stub = InferenceServiceStub(self._channel)

    def _stream(self, request: Request, timeout: float | None) -> Generator[Chunk, None, None]:
        with self._typed_errors():
            call = self._stub.Generate(wire.encode_request(request), timeout=timeout)
            try:
                yield from map(wire.decode_chunk, call)
            finally:
                call.cancel()

    def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        if isinstance(checked := checked_prompt(prompt), list):
            return checked
        with self._typed_errors():
            return list(self._stub.Tokenize(_tokenize_request(checked, options)).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        with self._typed_errors():
            return str(self._stub.Detokenize(_detokenize_request(token_ids, skip_special_tokens)).text)

    def model_info(self) -> ModelInfo:
        with self._typed_errors():
            return wire.decode_model_info(self._stub.GetModelInfo(pb.GetModelInfoRequest()))

    def close(self) -> None:
        self._closed = True
        self._channel.close()


class AsyncClient(_Connection, AsyncCalls):
    """An asyncio client. It belongs to the event loop that makes its first call."""

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        return grpc.aio.insecure_channel(self.address, _OPTIONS)

    @cached_property
    def _stub(self) -> Any:
        return InferenceServiceStub(self._channel)

    async def _stream(self, request: Request, timeout: float | None) -> AsyncGenerator[Chunk, None]:
        with self._typed_errors():
            call = self._stub.Generate(wire.encode_request(request), timeout=timeout)
            try:
                async for message in call:
                    yield wire.decode_chunk(message)
            finally:
                call.cancel()

    async def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        if isinstance(checked := checked_prompt(prompt), list):
            return checked
        with self._typed_errors():
            return list((await self._stub.Tokenize(_tokenize_request(checked, options))).token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        with self._typed_errors():
            return str((await self._stub.Detokenize(_detokenize_request(token_ids, skip_special_tokens))).text)

    async def model_info(self) -> ModelInfo:
        with self._typed_errors():
            return wire.decode_model_info(await self._stub.GetModelInfo(pb.GetModelInfoRequest()))

    async def close(self) -> None:
        self._closed = True
        await self._channel.close(None)
