"""Translates the calls of the gRPC service `jaxserve.v1` for the front end."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc_health.v1 import health

from jaxserve.api.auth import Keys
from jaxserve.frontend.frontend import Frontend
from jaxserve.frontend.outputs.request_stream import count_logprobs
from jaxserve.frontend.outputs.write_scheduler import WriteScheduler
from jaxserve.threads import off_loop_if_long
from jaxserve_client import checks, wire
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


async def _refuse(frontend: Frontend, error: JaxserveError, context: Context, method: str, given_id: str = "") -> None:
    frontend.metrics.on_error(error)
    status = wire.STATUS_CODES[type(error)]
    request_id = uuid.uuid4().hex
    with contextlib.suppress(InvalidRequestError):
        request_id = checks.identifier("request_id", given_id)
    frontend.log_refusal(request_id, method, status.name, error)
    trailers = [("x-request-id", request_id)]
    if isinstance(error, OverloadedError):
        trailers.append((wire.RETRY_TRAILER, str(int(error.retry_after * 1000))))
    elif isinstance(error, InvalidRequestError) and error.param:
        trailers.append((wire.PARAM_TRAILER, error.param))
    elif isinstance(error, UnavailableError):
        trailers.append((wire.STATE_TRAILER, frontend.state))
    # The message travels in a trailer, percent-encoded, and clients drop trailers of over 8 KiB.
    details = str(error).encode(errors="replace")[:2000].decode(errors="ignore")
    await context.abort(status, details, tuple(trailers))


class KeyCheck(grpc.aio.ServerInterceptor):
    """Guards every service but health, before a request is parsed."""

    def __init__(self, frontend: Frontend, keys: Keys) -> None:
        self._frontend = frontend
        self._keys = keys

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        try:
            if not handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/"):
                self._keys.check(dict(handler_call_details.invocation_metadata).get("authorization"))
        except AuthenticationError as error:

            async def refuse(_: object, context: Context, error: JaxserveError = error) -> None:
                await _refuse(self._frontend, error, context, handler_call_details.method)

            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(handler_call_details)


class Inference(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, frontend: Frontend, keys: Keys) -> None:
        self._frontend = frontend
        self._keys = keys
        # gRPC hands Python one finished operation a pass, in order, and a new call is one of those. Were writes started
        # any faster, each call would wait for 256 of them, and a busy server would accept 30 calls a second.
        self._waker = WriteScheduler(pause_per_write=1.25)

    @contextlib.asynccontextmanager
    async def _answering(self, request: Message, context: Context) -> AsyncIterator[None]:
        try:
            await _reading(request, _refuse_unknown_fields)
            yield
        except JaxserveError as error:
            method = request.DESCRIPTOR.name.removesuffix("Request")
            await _refuse(self._frontend, error, context, method, getattr(request, "request_id", ""))

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        request.request_id = request.request_id or uuid.uuid4().hex
        async with self._answering(request, context):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None) as cut_off:
                    return await self._write_reply(request, context, hang_up=partial(cut_off.reschedule, 0))
            # Raised out here, so that the reply is freed while the status waits for a client that may never read it.
            raise UnavailableError("the stream was cut off, because it was not being read and the queue was full")

    async def _write_reply(self, request: pb.GenerateRequest, context: Context, hang_up: Callable[[], None]) -> None:
        # Written, not yielded: gRPC leaves a cancelled call's generator to the garbage collector.
        decoded = await _reading(request, wire.decode_request)
        api_key = self._keys.check(wire.as_dict(context.invocation_metadata()).get("authorization"))
        encoder = wire.ChunkEncoder()
        async with self._frontend.generate(decoded, hang_up, self._waker, api_key) as chunks:
            await context.send_initial_metadata([(wire.SEED_HEADER, str(chunks.choices[0].seed))])
            async for chunk in chunks:
                await context.write(await off_loop_if_long(count_logprobs(chunk), partial(encoder.encode, chunk)))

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
