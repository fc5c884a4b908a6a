"""The gRPC door: `jaxserve.v1`, with the standard health and reflection services."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from jaxserve.api.guard import Keys, load_tls
from jaxserve.api.listening import address, cannot_listen, check_free
from jaxserve.frontend.frontend import Frontend, State
from jaxserve.frontend.generation import count_logprobs
from jaxserve.frontend.threads import off_loop_if_long
from jaxserve.frontend.waker import Waker
from jaxserve_client import wire
from jaxserve_client.errors import (
    AuthenticationError,
    InvalidRequestError,
    JaxserveError,
    OverloadedError,
    UnavailableError,
)
from jaxserve_client.requests import checked_options
from jaxserve_client.v1 import inference_pb2 as pb
from jaxserve_client.v1 import inference_pb2_grpc

SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name

T = TypeVar("T")
Context = Any  # grpc.aio.ServicerContext, which takes type arguments only in the stubs.


async def _reading(message: Any, read: Callable[[Any], T]) -> T:
    return await off_loop_if_long(message.ByteSize() // 32, partial(read, message))


def _refuse_unknown_fields(message: Message) -> None:
    """Protobuf would drop what a newer client asked for without a word."""
    if len(unknown := UnknownFieldSet(message)):
        raise InvalidRequestError(
            f"this server does not know field {unknown[0].field_number} of {message.DESCRIPTOR.name}"
        )
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for inner in [value] if isinstance(value, Message) else value:
                _refuse_unknown_fields(inner)


async def _refuse(frontend: Frontend, error: JaxserveError, context: Context) -> None:
    frontend.metrics.on_error(error)
    trailers = []
    if isinstance(error, OverloadedError):
        trailers.append((wire.RETRY_TRAILER, str(int(error.retry_after * 1000))))
    elif isinstance(error, InvalidRequestError) and error.param:
        trailers.append((wire.PARAM_TRAILER, error.param))
    elif isinstance(error, UnavailableError):
        trailers.append((wire.STATE_TRAILER, frontend.state))
    # The message travels in a trailer, percent-encoded, and clients drop trailers of over 8 KiB.
    details = str(error).encode(errors="replace")[:2000].decode(errors="ignore")
    await context.abort(wire.STATUS_CODES[type(error)], details, tuple(trailers))


class _KeyCheck(grpc.aio.ServerInterceptor):
    """Guards every service but health, before a request is parsed."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend, self._keys = frontend, Keys(frontend.config.api_key)

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        try:
            if not handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/"):
                self._keys.check(dict(handler_call_details.invocation_metadata).get("authorization"))
        except AuthenticationError as error:

            async def refuse(_: object, context: Context, error: JaxserveError = error) -> None:
                await _refuse(self._frontend, error, context)

            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(handler_call_details)


class _Inference(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        # gRPC hands Python one finished operation a pass, in order, and a new call is one of those. Were writes started
        # any faster, each call would wait for 256 of them, and a busy server would accept 30 calls a second.
        self._waker = Waker(passes_each=1.25)

    @contextlib.asynccontextmanager
    async def _answering(self, request: Message, context: Context) -> AsyncIterator[None]:
        try:
            await _reading(request, _refuse_unknown_fields)
            yield
        except JaxserveError as error:
            await _refuse(self._frontend, error, context)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        async with self._answering(request, context):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None) as cut_off:
                    return await self._write_reply(request, context, hang_up=partial(cut_off.reschedule, 0))
            # Raised out here, so that the reply is freed while the status waits for a client that may never read it.
            raise UnavailableError("the stream was cut off, because it was not being read and the queue was full")

    async def _write_reply(self, request: pb.GenerateRequest, context: Context, hang_up: Callable[[], None]) -> None:
        # Written, not yielded: gRPC leaves a cancelled call's generator to the garbage collector.
        decoded = await _reading(request, wire.decode_request)
        async with self._frontend.generate(decoded, hang_up, self._waker) as chunks:
            await context.send_initial_metadata([(wire.SEED_HEADER, str(chunks.streams[0].seed))])
            async for chunk in chunks:
                await context.write(await off_loop_if_long(count_logprobs(chunk), partial(wire.encode_chunk, chunk)))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._answering(request, context):
            prompt, keywords = await _reading(request, wire.decode_prompt)
            return pb.TokenizeResponse(token_ids=await self._frontend.tokenize(prompt, checked_options(keywords)))

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with self._answering(request, context):
            text = await self._frontend.detokenize(request.token_ids, skip_special_tokens=request.skip_special_tokens)
            return pb.DetokenizeResponse(text=text)

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: Context) -> pb.GetModelInfoResponse:
        async with self._answering(request, context):
            return pb.GetModelInfoResponse(**asdict(self._frontend.model_info()))

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: Context) -> pb.LoadAdapterResponse:
        async with self._answering(request, context):
            await self._frontend.adapters.load(request.lora_name, request.lora_path, replace=request.load_inplace)
            return pb.LoadAdapterResponse()

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: Context) -> pb.UnloadAdapterResponse:
        async with self._answering(request, context):
            self._frontend.adapters.unload(request.lora_name)
            return pb.UnloadAdapterResponse()


@contextlib.asynccontextmanager
async def open_grpc(frontend: Frontend, host: str, port: int) -> AsyncIterator[int]:
    """Listens until the block is left. Gives the port."""
    tls = load_tls(frontend.config)
    server = grpc.aio.server(
        interceptors=[_KeyCheck(frontend)] if frontend.config.api_key else [],
        options=[
            ("grpc.so_reuseport", 0),  # Or a second server on the same port would quietly take half of the calls.
            ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
            # gRPC cancels calls at random once 1000 wait for Python. The front end's own limit answers with a reason.
            ("grpc.server.max_pending_requests", 2**20),
            ("grpc.server.max_pending_requests_hard_limit", 2**20),
            # Pings find a client that has vanished without closing its connection. Clients may ping too.
            ("grpc.keepalive_time_ms", 30_000),
            ("grpc.keepalive_timeout_ms", 30_000),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.http2.min_ping_interval_without_data_ms", 1000),
            ("grpc.keepalive_permit_without_calls", 1),
        ],
    )
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(_Inference(frontend), server)
    statuses = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(statuses, server)
    reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    states: asyncio.Queue[State] = asyncio.Queue()
    frontend.on_state(states.put_nowait)

    async def publish(state: State) -> None:
        answer = health_pb2.HealthCheckResponse
        for service in ("", SERVICE):
            await statuses.set(service, answer.SERVING if state == "ready" else answer.NOT_SERVING)

    async def follow_state() -> None:
        while True:
            await publish(await states.get())

    await publish(frontend.state)
    check_free(host, port, "--grpc-port")
    try:
        if tls:
            port = server.add_secure_port(address(host, port), grpc.ssl_server_credentials([(tls.key, tls.chain)]))
        else:
            port = server.add_insecure_port(address(host, port))
    except RuntimeError as error:
        raise cannot_listen(host, port, "--grpc-port", error) from None
    await server.start()
    follower = asyncio.create_task(follow_state())
    try:
        yield port
    finally:
        await server.stop(grace=1)  # Long enough for streams that have just failed to say why.
        follower.cancel()
