"""Implements the gRPC service `jaxserve.v1.InferenceService` by calling the front end."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message as ProtoMessage
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc_health.v1 import health

from jaxserve.api.auth import ApiKeys
from jaxserve.frontend.frontend import Frontend
from jaxserve.frontend.outputs.embeddings import Embeddings
from jaxserve.frontend.outputs.request_stream import count_logprobs
from jaxserve.frontend.outputs.write_scheduler import WriteScheduler
from jaxserve.frontend.reporting.request_record import RequestRecord
from jaxserve.threads import off_loop_if_long
from jaxserve_client import checks, wire, wire_errors
from jaxserve_client.errors import AuthenticationError, InvalidRequestError, JaxserveError, UnavailableError
from jaxserve_client.requests import checked_options
from jaxserve_client.v1 import inference_pb2 as pb
from jaxserve_client.v1 import inference_pb2_grpc

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name

# An error's message travels in a trailer, percent-encoded, and clients drop trailers of over 8 KiB.
_MAX_ERROR_BYTES = 2000
_INFERENCE_METHODS = ("Generate", "Embed")

T = TypeVar("T")
RpcContext = Any  # It is grpc.aio.ServicerContext, which takes type arguments only in the stubs.


class InferenceService(inference_pb2_grpc.InferenceServiceServicer):
    """Has one method for each RPC in protos/jaxserve/v1/inference.proto."""

    def __init__(self, frontend: Frontend, keys: ApiKeys) -> None:
        self._frontend = frontend
        self._keys = keys
        # gRPC hands Python one completed operation in each pass of the event loop, in order, and a new call is one of
        # those. If writes started any faster, each new call would wait behind 256 of them, and a busy server would
        # accept only 30 calls a second.
        self._write_scheduler = WriteScheduler(pause_per_write=1.25)

    async def Generate(self, request: pb.GenerateRequest, context: RpcContext) -> None:
        request.request_id = request.request_id or uuid.uuid4().hex
        async with self._handling(request, context) as record:
            # The front end drops a stalled client by making this timeout expire.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None) as timeout:
                    disconnect = partial(timeout.reschedule, 0)
                    await self._stream_reply(request, context, record, disconnect)
                    return
            # This is raised after the reply has been freed, because the client may never read the status.
            raise UnavailableError("the stream was cut off, because it was not being read and the queue was full")

    async def _stream_reply(
        self, message: pb.GenerateRequest, context: RpcContext, record: RequestRecord, disconnect: Callable[[], None]
    ) -> None:
        """Writes the chunks. It does not yield them: gRPC leaves a cancelled call's generator to the collector."""
        request = await _off_loop_if_large(wire.decode_request, message)
        api_key = self._keys.check(record.headers.get("authorization"))
        encoder = wire.ChunkEncoder()
        async with self._frontend.generate(request, record, disconnect, self._write_scheduler, api_key) as stream:
            seed = stream.choices[0].seed
            await context.send_initial_metadata([(wire.SEED_HEADER, str(seed))])
            async for chunk in stream:
                response = await off_loop_if_long(count_logprobs(chunk), encoder.encode, chunk)
                await context.write(response)

    async def Embed(self, request: pb.EmbedRequest, context: RpcContext) -> pb.EmbedResponse:
        async with self._handling(request, context) as record:
            checked = await _off_loop_if_large(wire.decode_embed_request, request)
            api_key = self._keys.check(record.headers.get("authorization"))
            embeddings = await self._frontend.embed(checked, record, api_key)
            return await off_loop_if_long(embeddings.vectors.size // 32, _encode_embeddings, embeddings)

    async def Tokenize(self, request: pb.TokenizeRequest, context: RpcContext) -> pb.TokenizeResponse:
        async with self._handling(request, context):
            prompt, keywords = await _off_loop_if_large(wire.decode_prompt, request)
            token_ids = await self._frontend.tokenize(prompt, checked_options(keywords))
            return pb.TokenizeResponse(token_ids=token_ids)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: RpcContext) -> pb.DetokenizeResponse:
        async with self._handling(request, context):
            text = await self._frontend.detokenize(request.token_ids, skip_special_tokens=request.skip_special_tokens)
            return pb.DetokenizeResponse(text=text)

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: RpcContext) -> pb.GetModelInfoResponse:
        async with self._handling(request, context):
            return pb.GetModelInfoResponse(**asdict(self._frontend.model_info()))

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: RpcContext) -> pb.LoadAdapterResponse:
        async with self._handling(request, context):
            await self._frontend.adapters.load(request.lora_name, request.lora_path, replace=request.load_inplace)
            return pb.LoadAdapterResponse()

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: RpcContext) -> pb.UnloadAdapterResponse:
        async with self._handling(request, context):
            self._frontend.adapters.unload(request.lora_name)
            return pb.UnloadAdapterResponse()

    @contextlib.asynccontextmanager
    async def _handling(self, request: ProtoMessage, context: RpcContext) -> AsyncIterator[RequestRecord]:
        """Refuses unknown fields, has the call reported, and turns a JaxserveError in the block into its status."""
        method = request.DESCRIPTOR.name.removesuffix("Request")
        record = _new_record(method, context, getattr(request, "request_id", ""))
        try:
            with self._frontend.reporter.reporting(record):
                await _off_loop_if_large(_refuse_unknown_fields, request)
                yield record
        except JaxserveError as error:
            await _abort(self._frontend, context, error, record.request_id)


class ApiKeyInterceptor(grpc.aio.ServerInterceptor):
    """Checks the API key for every service but health, before the request is parsed."""

    def __init__(self, frontend: Frontend, keys: ApiKeys) -> None:
        self._frontend = frontend
        self._keys = keys

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        method = handler_call_details.method
        if not method.startswith(f"/{health.SERVICE_NAME}/"):
            headers = dict(handler_call_details.invocation_metadata)
            try:
                self._keys.check(headers.get("authorization"))
            except AuthenticationError as error:
                return self._refusing_handler(method, error)
        return await continuation(handler_call_details)

    def _refusing_handler(self, method: str, error: AuthenticationError) -> Any:
        async def refuse(_: object, context: RpcContext) -> None:
            record = _new_record(method, context)
            record.error = error
            record.status = grpc.StatusCode.UNAUTHENTICATED.name
            self._frontend.reporter.report(record)
            await _abort(self._frontend, context, error, record.request_id)

        return grpc.stream_stream_rpc_method_handler(refuse)


async def _off_loop_if_large(work: Callable[[Any], T], message: Any) -> T:
    """Returns `work(message)`, computed on a thread if the message is large."""
    return await off_loop_if_long(message.ByteSize() // 32, work, message)


def _encode_embeddings(embeddings: Embeddings) -> pb.EmbedResponse:
    response = pb.EmbedResponse(usage=asdict(embeddings.usage))
    for vector in embeddings.vectors:
        response.embeddings.add(values=vector.tolist())
    return response


def _refuse_unknown_fields(message: ProtoMessage) -> None:
    """Refuses fields from a newer client, at any depth. Protobuf would silently ignore what they ask for."""
    unknown = UnknownFieldSet(message)
    if len(unknown) > 0:
        number = unknown[0].field_number
        raise InvalidRequestError(f"this server does not know field {number} of {message.DESCRIPTOR.name}")
    for field, value in message.ListFields():
        if not field.message_type or field.message_type.GetOptions().map_entry:
            continue
        children = [value] if isinstance(value, ProtoMessage) else value
        for child in children:
            _refuse_unknown_fields(child)


def _new_record(method: str, context: RpcContext, request_id: str = "") -> RequestRecord:
    """A call whose id is absent or not valid gets a new one."""
    try:
        checks.identifier("request_id", request_id)
    except InvalidRequestError:
        request_id = uuid.uuid4().hex
    headers = wire.metadata_dict(context.invocation_metadata())
    is_inference = method.endswith(_INFERENCE_METHODS)
    return RequestRecord(request_id, method, headers, is_inference=is_inference)


async def _abort(frontend: Frontend, context: RpcContext, error: JaxserveError, request_id: str) -> None:
    """Ends the call with the error's status."""
    status = wire_errors.STATUS_CODES[type(error)]
    trailers = (("x-request-id", request_id), *wire_errors.encode_trailers(error, frontend.state))
    encoded = str(error).encode(errors="replace")
    details = encoded[:_MAX_ERROR_BYTES].decode(errors="ignore")
    await context.abort(status, details, trailers)
