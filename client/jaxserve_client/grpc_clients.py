"""Implements `Client` and `AsyncClient`, which call a jaxserve server over gRPC."""

import asyncio
import math
import os
import re
import threading
import time
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import grpc

from jaxserve_client import checks, wire
from jaxserve_client.calls import AsyncCalls, Calls
from jaxserve_client.errors import UnavailableError
from jaxserve_client.failover import Failover, ResumableStream, ServerList
from jaxserve_client.list_call import ListCall
from jaxserve_client.replies import Chunk, ModelInfo, Reply
from jaxserve_client.requests import CheckedPrompt, CheckedRequest, Prompt, checked_options, checked_prompt
from jaxserve_client.v1 import inference_pb2 as pb
from jaxserve_client.v1.inference_pb2_grpc import InferenceServiceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"

_CANCEL_SECONDS = 1  # The longest wait for the cancelled calls of a list to end.
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # gRPC's default back-off grows to two minutes. A server that had restarted would seem down for that long.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Pings detect a server that has frozen, or vanished without closing the connection.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class _GrpcClientBase:
    """Holds what `Client` and `AsyncClient` share: the addresses, the credentials and the channels."""

    _GRPC: ModuleType  # `grpc` or `grpc.aio`.

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool = False,
        ca_file: str | os.PathLike[str] | None = None,
        resume_timeout: float = 60,
    ) -> None:
        """Makes a client, which sends nothing before its first call.

        `address` is HOST:PORT of a server's gRPC port, or a list of servers of the same model. `tls` turns TLS on and
        trusts the usual authorities; `ca_file` turns it on and trusts that PEM file. If a stream's server is lost, the
        stream resumes on any server that accepts it within `resume_timeout` seconds.
        """
        addresses = _checked_addresses(address)
        self.address = addresses[0]
        self._metadata = _authorization(api_key)
        resume_timeout = checks.number(0, math.inf, "a number of seconds")("resume_timeout", resume_timeout)
        self._servers = ServerList(addresses, resume_timeout)
        self._credentials = None
        if checks.boolean("tls", tls) or ca_file:
            self._credentials = grpc.ssl_channel_credentials(_read_certificates(ca_file))
        self._channels: list[Any] = []
        self._stubs: dict[str, Any] = {}
        self._list_stops: set[Future[None]] = set()  # Cancelling one of these ends a list of a blocking client.
        self._lock = threading.Lock()
        self._closed = False

    def _stub(self, address: str) -> Any:
        """Returns the stub for an address, and opens its channel on first use."""
        with self._lock:
            if self._closed:
                raise UnavailableError("this client is closed")
            if address not in self._stubs:
                if self._credentials:
                    channel = self._GRPC.secure_channel(address, self._credentials, _CHANNEL_OPTIONS)
                else:
                    channel = self._GRPC.insecure_channel(address, _CHANNEL_OPTIONS)
                self._channels.append(channel)
                self._stubs[address] = InferenceServiceStub(channel)
            return self._stubs[address]

    def _start_generate(self, stream: ResumableStream) -> Any:
        stub = self._stub(stream.address)
        metadata = (*self._metadata, *stream.headers.items())
        return stub.Generate(stream.request_message(), timeout=stream.timeout, metadata=metadata)

    def _mark_closed(self) -> list[Any]:
        """Refuses further calls, and returns the channels to close."""
        with self._lock:
            self._closed = True
            for stop in self._list_stops:
                stop.cancel()
            return self._channels

    @contextmanager
    def _unavailable_if_closed(self) -> Iterator[None]:
        """Turns the failure of a call that `close` interrupted into an UnavailableError.

        Closing a channel cancels its calls. Their readers would see CancelledError, though nobody cancelled them.
        """
        try:
            yield
        except (grpc.RpcError, asyncio.CancelledError):
            if self._closed:
                raise UnavailableError("this client is closed") from None
            raise


def _checked_addresses(address: Any) -> list[str]:
    addresses = [address]
    if isinstance(address, list | tuple) and address:
        addresses = list(address)
    for entry in addresses:
        if not isinstance(entry, str) or not entry or entry.startswith(("http://", "https://")):
            raise ValueError(f"an address is HOST:PORT of the gRPC port, such as {DEFAULT_ADDRESS}, not {entry!r}")
    return addresses


def _authorization(api_key: str | None) -> tuple[tuple[str, str], ...]:
    """Returns the gRPC metadata that carries the API key."""
    if api_key is None:
        return ()
    if not isinstance(api_key, str) or not re.fullmatch("[ -~]+", api_key.strip()):
        raise ValueError("the API key is empty, or is not printable ASCII")
    return (("authorization", f"Bearer {api_key.strip()}"),)


def _read_certificates(ca_file: str | os.PathLike[str] | None) -> bytes | None:
    """Returns the certificates to trust. With None, gRPC trusts the usual authorities."""
    if not ca_file:
        return None
    try:
        certificates = Path(ca_file).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"{ca_file} cannot be read: {error.strerror}") from None
    if b"BEGIN CERTIFICATE" not in certificates:
        raise ValueError(f"{ca_file} holds no PEM certificate")
    return certificates


def _tokenize_request(prompt: CheckedPrompt, options: dict[str, Any]) -> pb.TokenizeRequest:
    return pb.TokenizeRequest(**wire.encode_prompt(prompt, checked_options(options)))


def _detokenize_request(token_ids: Sequence[int], skip_special_tokens: bool) -> pb.DetokenizeRequest:
    token_ids = checks.token_ids("token_ids", token_ids)
    return pb.DetokenizeRequest(token_ids=token_ids, skip_special_tokens=skip_special_tokens)


def _load_request(name: str, path: str | os.PathLike[str], replace: bool) -> pb.LoadAdapterRequest:
    return pb.LoadAdapterRequest(
        lora_name=checks.text("name", name),
        lora_path=checks.text("path", os.fspath(path)),
        load_inplace=checks.boolean("replace", replace),
    )


def _ignore_lost_wakeup(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """gRPC wakes all event loops through one socket, and those that find it already read get a harmless error."""
    if not isinstance(context.get("exception"), BlockingIOError):
        loop.default_exception_handler(context)


class Client(_GrpcClientBase, Calls):
    """A blocking client. Many threads may share one."""

    _GRPC = grpc

    def _stream(self, request: CheckedRequest, timeout: float | None) -> Generator[Chunk, None, None]:
        stream = ResumableStream(self._servers, request, timeout)
        while not stream.done:
            call = self._start_generate(stream)
            try:
                with self._unavailable_if_closed():
                    stream.on_headers(call.initial_metadata())
                    for message in call:
                        if chunk := stream.on_message(message):
                            yield chunk
                return
            except grpc.RpcError as error:
                if not stream.done:
                    time.sleep(stream.on_error(error))
            finally:
                call.cancel()

    def _generate_list(self, call: ListCall) -> list[Reply]:
        """gRPC's blocking API needs a thread for each stream, so a list runs on an event loop, in one thread."""
        stop: Future[None] = Future()
        with self._lock:
            if self._closed:
                raise UnavailableError("this client is closed")
            self._list_stops.add(stop)
        with ThreadPoolExecutor(1, "jaxserve-list") as thread:
            try:
                return thread.submit(asyncio.run, self._run_list(call, stop)).result()
            finally:
                with self._lock:
                    self._list_stops.remove(stop)
                    stop.cancel()  # After Ctrl-C the list is still running.

    async def _run_list(self, call: ListCall, stop: Future[None]) -> list[Reply]:
        asyncio.get_running_loop().set_exception_handler(_ignore_lost_wakeup)
        async with AsyncClient() as client:
            client._servers = self._servers
            client._metadata = self._metadata
            client._credentials = self._credentials
            replies = asyncio.create_task(client._generate_list(call))
            stopped = asyncio.wrap_future(stop)
            stopped.add_done_callback(lambda _: replies.cancel())
            try:
                return await replies
            except asyncio.CancelledError:
                raise UnavailableError("this client is closed") from None
            finally:
                stopped.cancel()
                # gRPC's tasks end when their calls do. Otherwise it would report to this loop after it has closed.
                if grpc_tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                    await asyncio.wait(grpc_tasks, timeout=_CANCEL_SECONDS)

    def _call(self, method: str, message: Any, *headers: tuple[str, str]) -> Any:
        """Makes a unary call, on the first server that accepts it."""
        failover = Failover(self._servers)
        while True:
            rpc = getattr(self._stub(failover.address), method)
            try:
                with self._unavailable_if_closed():
                    response = rpc(message, metadata=(*self._metadata, *headers))
                failover.on_progress()
                return response
            except grpc.RpcError as error:
                failover.on_error(error)

    def _embed(self, request: CheckedRequest) -> list[list[float]]:
        response = self._call("Embed", wire.encode_embed_request(request), *request.headers.items())
        return wire.decode_embeddings(response)

    def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        checked = checked_prompt(prompt)
        if isinstance(checked, list):  # It is already token ids.
            return checked
        response = self._call("Tokenize", _tokenize_request(checked, options))
        return list(response.token_ids)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        response = self._call("Detokenize", _detokenize_request(token_ids, skip_special_tokens))
        return str(response.text)

    def model_info(self) -> ModelInfo:
        response = self._call("GetModelInfo", pb.GetModelInfoRequest())
        return wire.decode_model_info(response)

    def load_adapter(self, name: str, path: str | os.PathLike[str], *, replace: bool = False) -> None:
        """Loads a LoRA adapter on one server only. `path` is a folder within that server's --lora-folder."""
        self._call("LoadAdapter", _load_request(name, path, replace))

    def unload_adapter(self, name: str) -> None:
        self._call("UnloadAdapter", pb.UnloadAdapterRequest(lora_name=checks.text("name", name)))

    def close(self) -> None:
        for channel in self._mark_closed():
            channel.close()


class AsyncClient(_GrpcClientBase, AsyncCalls):
    """An asyncio client. It belongs to the event loop that makes its first call."""

    _GRPC = grpc.aio

    async def _stream(
        self, request: CheckedRequest, timeout: float | None, list_call: ListCall | None = None
    ) -> AsyncGenerator[Chunk, None]:
        stream = ResumableStream(self._servers, request, timeout, list_call)
        while not stream.done:
            call = self._start_generate(stream)
            try:
                with self._unavailable_if_closed():
                    stream.on_headers(await call.initial_metadata())
                    async for message in call:
                        if chunk := stream.on_message(message):
                            yield chunk
                return
            except grpc.RpcError as error:
                if not stream.done:
                    await asyncio.sleep(stream.on_error(error))
            finally:
                call.cancel()

    async def _generate_list(self, call: ListCall) -> list[Reply]:
        return await call.run(partial(self._stream, timeout=None, list_call=call))

    async def _call(self, method: str, message: Any, *headers: tuple[str, str]) -> Any:
        """Makes a unary call, on the first server that accepts it."""
        failover = Failover(self._servers)
        while True:
            rpc = getattr(self._stub(failover.address), method)
            try:
                with self._unavailable_if_closed():
                    response = await rpc(message, metadata=(*self._metadata, *headers))
                failover.on_progress()
                return response
            except grpc.RpcError as error:
                failover.on_error(error)

    async def _embed(self, request: CheckedRequest) -> list[list[float]]:
        response = await self._call("Embed", wire.encode_embed_request(request), *request.headers.items())
        return wire.decode_embeddings(response)

    async def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        checked = checked_prompt(prompt)
        if isinstance(checked, list):  # It is already token ids.
            return checked
        response = await self._call("Tokenize", _tokenize_request(checked, options))
        return list(response.token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        response = await self._call("Detokenize", _detokenize_request(token_ids, skip_special_tokens))
        return str(response.text)

    async def model_info(self) -> ModelInfo:
        response = await self._call("GetModelInfo", pb.GetModelInfoRequest())
        return wire.decode_model_info(response)

    async def load_adapter(self, name: str, path: str | os.PathLike[str], *, replace: bool = False) -> None:
        """Loads a LoRA adapter on one server only. `path` is a folder within that server's --lora-folder."""
        await self._call("LoadAdapter", _load_request(name, path, replace))

    async def unload_adapter(self, name: str) -> None:
        await self._call("UnloadAdapter", pb.UnloadAdapterRequest(lora_name=checks.text("name", name)))

    async def close(self) -> None:
        for channel in self._mark_closed():
            await channel.close(None)
