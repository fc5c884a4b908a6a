"""Clients of a jaxserve server, over gRPC."""

import asyncio
import os
import re
import threading
import time
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import grpc

from jaxserve_client import checks, wire
from jaxserve_client.calls import AsyncCalls, Calls
from jaxserve_client.errors import UnavailableError
from jaxserve_client.failover import ResumableStream, Servers, Tries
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
    # Pings find a server that has frozen, or vanished without closing the connection.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class _Connection:
    _GRPC: ModuleType

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool = False,
        ca_file: str | os.PathLike[str] | None = None,
        resume_timeout: float = 60,
    ) -> None:
        """`address` is HOST:PORT of a server's gRPC port, or a list of servers of the same model.

        `tls` trusts the usual authorities; `ca_file` turns TLS on and trusts that PEM file. A stream whose server is
        lost goes on wherever it can, if a server takes it within `resume_timeout` seconds. Nothing is sent before the
        first call.
        """
        addresses = list(address) if isinstance(address, list | tuple) and address else [address]
        for each in addresses:
            if not isinstance(each, str) or not each or each.startswith(("http://", "https://")):
                raise ValueError(f"an address is HOST:PORT of the gRPC port, such as {DEFAULT_ADDRESS}, not {each!r}")
        if api_key is not None and not (isinstance(api_key, str) and re.fullmatch("[ -~]+", api_key.strip())):
            raise ValueError("the API key is empty, or is not printable ASCII")
        patience = checks.real(0, float("inf"), "a number of seconds")("resume_timeout", resume_timeout)
        self.address = str(addresses[0])
        self._servers = Servers([*map(str, addresses)], patience)
        self._metadata = (("authorization", f"Bearer {api_key.strip()}"),) if api_key else ()
        self._credentials = (
            grpc.ssl_channel_credentials(_trusted(ca_file)) if checks.switch("tls", tls) or ca_file else None
        )
        self._channels: list[Any] = []
        self._stubs: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._closed = False

    def _stub(self, tries: Tries) -> Any:
        with self._lock:
            if self._closed:
                raise UnavailableError("this client is closed")
            if (address := tries.address) not in self._stubs:
                self._channels.append(
                    self._GRPC.secure_channel(address, self._credentials, _OPTIONS)
                    if self._credentials
                    else self._GRPC.insecure_channel(address, _OPTIONS)
                )
                self._stubs[address] = InferenceServiceStub(self._channels[-1])
            return self._stubs[address]

    def _end(self) -> list[Any]:
        """The channels to close."""
        with self._lock:
            self._closed = True
            return self._channels

    @contextmanager
    def _unless_closed(self) -> Iterator[None]:
        """Closing a channel cancels its calls, though nobody cancelled the tasks that read them."""
        try:
            yield
        except (grpc.RpcError, asyncio.CancelledError):
            if self._closed:
                raise UnavailableError("this client is closed") from None
            raise


def _trusted(ca_file: str | os.PathLike[str] | None) -> bytes | None:
    try:
        certificates = Path(ca_file).expanduser().read_bytes() if ca_file else None
    except OSError as error:
        raise ValueError(f"{ca_file} cannot be read: {error.strerror}") from None
    if certificates is not None and b"BEGIN CERTIFICATE" not in certificates:
        raise ValueError(f"{ca_file} holds no PEM certificate")
    return certificates


def _tokenize_request(prompt: CheckedPrompt, options: dict[str, Any]) -> pb.TokenizeRequest:
    return pb.TokenizeRequest(**wire.encode_prompt(prompt, checked_options(options)))


def _detokenize_request(token_ids: Sequence[int], skip_special_tokens: bool) -> pb.DetokenizeRequest:
    return pb.DetokenizeRequest(
        token_ids=checks.token_ids("token_ids", token_ids), skip_special_tokens=skip_special_tokens
    )


def _load_request(name: str, path: str | os.PathLike[str], replace: bool) -> pb.LoadAdapterRequest:
    return pb.LoadAdapterRequest(
        lora_name=checks.text("name", name),
        lora_path=checks.text("path", os.fspath(path)),
        load_inplace=checks.switch("replace", replace),
    )


class Client(_Connection, Calls):
    """A blocking client. Many threads may share one."""

    _GRPC = grpc

    def _stream(self, request: Request, timeout: float | None) -> Generator[Chunk, None, None]:
        stream = ResumableStream(self._servers, request, timeout)
        while not stream.done:
            call = self._stub(stream).Generate(stream.message(), timeout=stream.timeout, metadata=self._metadata)
            try:
                with self._unless_closed():
                    stream.on_headers(call.initial_metadata())
                    yield from filter(None, map(stream.on_message, call))
                return
            except grpc.RpcError as error:
                time.sleep(0 if stream.done else stream.on_error(error))
            finally:
                call.cancel()

    def _call(self, method: str, message: Any) -> Any:
        tries = Tries(self._servers)
        while True:
            try:
                with self._unless_closed():
                    answer = getattr(self._stub(tries), method)(message, metadata=self._metadata)
                tries.on_progress()
                return answer
            except grpc.RpcError as error:
                tries.on_error(error)

    def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        if isinstance(checked := checked_prompt(prompt), list):
            return checked
        return list(self._call("Tokenize", _tokenize_request(checked, options)).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return str(self._call("Detokenize", _detokenize_request(token_ids, skip_special_tokens)).text)

    def model_info(self) -> ModelInfo:
        return wire.decode_model_info(self._call("GetModelInfo", pb.GetModelInfoRequest()))

    def load_adapter(self, name: str, path: str | os.PathLike[str], *, replace: bool = False) -> None:
        """On one server. `path` is a folder within its --lora-folder."""
        self._call("LoadAdapter", _load_request(name, path, replace))

    def unload_adapter(self, name: str) -> None:
        self._call("UnloadAdapter", pb.UnloadAdapterRequest(lora_name=checks.text("name", name)))

    def close(self) -> None:
        for channel in self._end():
            channel.close()


class AsyncClient(_Connection, AsyncCalls):
    """An asyncio client. It belongs to the event loop that makes its first call."""

    _GRPC = grpc.aio

    async def _stream(self, request: Request, timeout: float | None) -> AsyncGenerator[Chunk, None]:
        stream = ResumableStream(self._servers, request, timeout)
        while not stream.done:
            call = self._stub(stream).Generate(stream.message(), timeout=stream.timeout, metadata=self._metadata)
            try:
                with self._unless_closed():
                    stream.on_headers(await call.initial_metadata())
                    async for message in call:
                        if chunk := stream.on_message(message):
                            yield chunk
                return
            except grpc.RpcError as error:
                await asyncio.sleep(0 if stream.done else stream.on_error(error))
            finally:
                call.cancel()

    async def _call(self, method: str, message: Any) -> Any:
        tries = Tries(self._servers)
        while True:
            try:
                with self._unless_closed():
                    answer = await getattr(self._stub(tries), method)(message, metadata=self._metadata)
                tries.on_progress()
                return answer
            except grpc.RpcError as error:
                tries.on_error(error)

    async def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        if isinstance(checked := checked_prompt(prompt), list):
            return checked
        return list((await self._call("Tokenize", _tokenize_request(checked, options))).token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return str((await self._call("Detokenize", _detokenize_request(token_ids, skip_special_tokens))).text)

    async def model_info(self) -> ModelInfo:
        return wire.decode_model_info(await self._call("GetModelInfo", pb.GetModelInfoRequest()))

    async def load_adapter(self, name: str, path: str | os.PathLike[str], *, replace: bool = False) -> None:
        """On one server. `path` is a folder within its --lora-folder."""
        await self._call("LoadAdapter", _load_request(name, path, replace))

    async def unload_adapter(self, name: str) -> None:
        await self._call("UnloadAdapter", pb.UnloadAdapterRequest(lora_name=checks.text("name", name)))

    async def close(self) -> None:
        for channel in self._end():
            await channel.close(None)
