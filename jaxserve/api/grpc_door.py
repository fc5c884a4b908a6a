"""The gRPC door: `jaxserve.v1`, with the standard health and reflection services."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from jaxserve.api.listening import address, cannot_listen, check_free
from jaxserve.frontend.frontend import Frontend, State
from jaxserve.frontend.generation import count_logprobs
from jaxserve.frontend.threads import off_loop_if_long
from jaxserve_client import wire
from jaxserve_client.errors import InvalidRequestError, JaxserveError, OverloadedError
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


class _Inference(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    @contextlib.asynccontextmanager
    async def _answering(self, request: Message, context: Context) -> AsyncIterator[None]:
        try:
            await _reading(request, _refuse_unknown_fields)
            yield
        except JaxserveError as error:
            self._frontend.metrics.on_error(error)
            trailers = []
            if isinstance(error, OverloadedError):
                trailers.append((wire.RETRY_TRAILER, str(int(error.retry_after * 1000))))
            elif isinstance(error, InvalidRequestError) and error.param:
                trailers.append((wire.PARAM_TRAILER, error.param))
            # The message travels in a trailer, percent-encoded, and clients drop trailers of over 8 KiB.
            details = str(error).encode(errors="replace")[:2000].decode(errors="ignore")
            await context.abort(wire.STATUS_CODES[type(error)], details, tuple(trailers))

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        # Written, not yielded: gRPC leaves a cancelled call's generator to the garbage collector.
        async with (
            self._answering(request, context),
            self._frontend.generate(await _reading(request, wire.decode_request)) as chunks,
        ):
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


@contextlib.asynccontextmanager
async def open_grpc(frontend: Frontend, host: str, port: int) -> AsyncIterator[int]:
    """Listens until the block is left. Gives the port."""
    server = grpc.aio.server(
        options=[
            ("grpc.so_reuseport", 0),  # Or a second server on the same port would quietly take half of the calls.
            ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
            # gRPC cancels calls at random once 1000 wait for Python. The front end's own limit answers with a reason.
            ("grpc.server.max_pending_requests", 2**20),
            ("grpc.server.max_pending_requests_hard_limit", 2**20),
        ]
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
