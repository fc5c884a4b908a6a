"""Translates requests, replies and errors to protobuf and back, for the SDK and the server alike."""

import json
from dataclasses import asdict, fields, replace
from typing import Any

import grpc
from google.protobuf.message import Message

from jaxserve_client import checks, errors
from jaxserve_client.keywords import PromptOptions
from jaxserve_client.replies import Chunk, FinishReason, Logprob, ModelInfo, ToolCall, Usage
from jaxserve_client.requests import Chat, CheckedPrompt, Request, checked_chat, checked_prompt, checked_request
from jaxserve_client.structures import Structure
from jaxserve_client.v1 import inference_pb2 as pb

MAX_MESSAGE_BYTES = 16 * 2**20
RETRY_TRAILER = "grpc-retry-pushback-ms"
PARAM_TRAILER = "jaxserve-param"
STATE_TRAILER = "jaxserve-state"
SEED_HEADER = "jaxserve-seed"

STATUS_CODES: dict[type[errors.JaxserveError], grpc.StatusCode] = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    errors.NotAllowedError: grpc.StatusCode.PERMISSION_DENIED,
    errors.ModelNotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.DeadlineExceededError: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.InternalError: grpc.StatusCode.INTERNAL,
}
_FINISH_REASONS: dict[FinishReason | None, Any] = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}
_FINISH_NAMES = {number: name for name, number in _FINISH_REASONS.items()}


def _given(message: Message) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


def encode_prompt(prompt: CheckedPrompt, options: PromptOptions) -> dict[str, Any]:
    """The fields that GenerateRequest and TokenizeRequest share."""
    variables = options.chat_template_kwargs
    written = {
        "chat_template_kwargs": json.dumps(variables) if variables else None,
        "tools": [*map(vars, options.tools)],
    }
    shared = {"prompt_options": vars(options) | written}
    if isinstance(prompt, str):
        return shared | {"text": prompt}
    return shared | ({"chat": asdict(prompt)} if isinstance(prompt, Chat) else {"token_ids": {"ids": prompt}})


def decode_prompt(message: pb.GenerateRequest | pb.TokenizeRequest) -> tuple[CheckedPrompt, dict[str, Any]]:
    """The prompt, and the keywords of its options."""
    keywords = _given(message.prompt_options)
    if (name := "chat_template_kwargs") in keywords:
        keywords[name] = checks.parsed_json(name, keywords[name])
    if "tools" in keywords:
        keywords["tools"] = [{"function": _given(tool)} for tool in keywords["tools"]]
    kind = message.WhichOneof("prompt")
    if kind is None:
        choices = ", ".join(choice.name for choice in message.DESCRIPTOR.oneofs_by_name["prompt"].fields)
        raise checks.invalid("prompt", f"is missing; set one of {choices}")
    if kind == "chat":
        turns = [
            {"content": "", **_given(turn), "tool_calls": [_decode_call(call).as_dict() for call in turn.tool_calls]}
            for turn in message.chat.messages
        ]
        return checked_chat(turns), keywords
    return checked_prompt(message.text if kind == "text" else getattr(message, kind).ids), keywords


def encode_request(request: Request) -> pb.GenerateRequest:
    [prompt], sampling = request.prompts, pb.SamplingParams(**vars(request.sampling))
    shared = encode_prompt(prompt, request.options)
    choice = request.tool_choice
    return pb.GenerateRequest(
        **shared,
        sampling=sampling,
        model=request.model,
        request_id=request.request_id,
        resume=[{"ids": ids} for ids in request.resume],
        structured_outputs=_encode_structure(request.structure) if request.structure else None,
        tool_choice=None if choice.mode == "auto" else choice.mode,
        tool_name=choice.name,
        parallel_tool_calls=choice.parallel,
    )


def _encode_structure(given: Structure) -> dict[str, Any]:
    value = {"choices": json.loads(given.text)} if given.kind == "choice" else given.text
    return {given.kind: value, "whitespace_pattern": given.whitespace, "disable_additional_properties": given.closed}


def _decode_shape(message: pb.GenerateRequest) -> dict[str, Any]:
    """The keywords of structured output and of the choice of a tool."""
    structure = _given(message.structured_outputs)
    if "choice" in structure:
        structure["choice"] = structure["choice"].choices
    if message.tool_name and message.tool_choice not in ("", "required"):
        raise checks.refuse("tool_choice", "required or empty, since tool_name is set", message.tool_choice)
    return {
        "structured_outputs": structure,
        "tool_choice": {"function": {"name": message.tool_name}} if message.tool_name else message.tool_choice,
        "parallel_tool_calls": message.parallel_tool_calls if message.HasField("parallel_tool_calls") else None,
    }


def _decode_call(message: pb.ToolCall) -> ToolCall:
    return ToolCall(message.id, message.name, message.arguments, message.index)


def decode_request(message: pb.GenerateRequest) -> Request:
    prompt, keywords = decode_prompt(message)
    keywords |= _given(message.sampling) | _decode_shape(message)
    names = {"model": message.model or None, "request_id": message.request_id or None}
    resume = [checks.token_ids("resume", choice.ids) for choice in message.resume]
    return replace(checked_request([prompt], keywords | names), resume=resume)


def _encode_logprob(given: Logprob) -> pb.Logprob:
    top = map(_encode_logprob, given.top)
    return pb.Logprob(token_id=given.token_id, piece=given.piece, logprob=given.logprob, rank=given.rank, top=top)


def _decode_logprob(message: pb.Logprob) -> Logprob:
    logprob = message.logprob if message.HasField("logprob") else None
    return Logprob(message.token_id, message.piece, logprob, message.rank, tuple(map(_decode_logprob, message.top)))


class ChunkEncoder:
    """Encodes the chunks of one stream. Its choices all carry the same prompt logprobs, which are encoded once."""

    def __init__(self) -> None:
        self._prompt_logprobs = b""

    def encode(self, chunk: Chunk) -> pb.GenerateResponse:
        message = _encode_chunk(chunk)
        if chunk.prompt_logprobs:
            if not self._prompt_logprobs:
                alone = pb.GenerateResponse(prompt_logprobs=map(_encode_logprob, chunk.prompt_logprobs))
                self._prompt_logprobs = alone.SerializeToString()
            message.MergeFromString(self._prompt_logprobs)
        return message


def _encode_chunk(chunk: Chunk) -> pb.GenerateResponse:
    message = pb.GenerateResponse(text=chunk.text, token_ids=chunk.token_ids, index=chunk.index)
    if chunk.logprobs:
        message.logprobs.extend(map(_encode_logprob, chunk.logprobs))
    if chunk.tool_calls:
        message.tool_calls.extend(pb.ToolCall(**asdict(call)) for call in chunk.tool_calls)
    if chunk.usage:
        message.finish_reason = _FINISH_REASONS[chunk.finish_reason]
        message.usage.CopyFrom(pb.Usage(**asdict(chunk.usage)))
    if isinstance(chunk.stop_reason, str):
        message.stop_string = chunk.stop_reason
    elif chunk.stop_reason is not None:
        message.stop_token_id = chunk.stop_reason
    return message


def decode_chunk(message: pb.GenerateResponse, prompt_logprobs: list[Logprob] | None = None) -> Chunk:
    """`prompt_logprobs` are those that another choice of the stream has brought, and need not be decoded again."""
    if not message.prompt_logprobs:
        prompt_logprobs = None
    elif prompt_logprobs is None:
        prompt_logprobs = list(map(_decode_logprob, message.prompt_logprobs))
    stop, used = message.WhichOneof("stop_reason"), message.usage
    return Chunk(
        text=message.text,
        token_ids=list(message.token_ids),
        finish_reason=_FINISH_NAMES.get(message.finish_reason, "stop"),  # A later server may know more ways to stop.
        stop_reason=stop and getattr(message, stop),
        usage=Usage(used.prompt_tokens, used.completion_tokens, used.cached_tokens) if message.finish_reason else None,
        index=message.index,
        logprobs=list(map(_decode_logprob, message.logprobs)) or None,
        prompt_logprobs=prompt_logprobs,
        tool_calls=list(map(_decode_call, message.tool_calls)) or None,
    )


def decode_model_info(message: pb.GetModelInfoResponse) -> ModelInfo:
    values = {field.name: getattr(message, field.name) for field in fields(ModelInfo)}
    values["names"], values["adapters"] = list(message.names), list(message.adapters)
    for name in ("pipeline_parallel_size", "nnodes"):  # A server that is older than these sends zeros.
        values[name] = values[name] or 1
    return ModelInfo(**values)


def as_dict(metadata: Any) -> dict[str, Any]:
    return {key: value for key, value in metadata or ()}  # noqa: C416  It is no true mapping.


def decode_error(error: Any, address: str) -> errors.JaxserveError:
    code, details = error.code(), error.details() or error.code().name
    trailers = as_dict(error.trailing_metadata())
    if code == grpc.StatusCode.INVALID_ARGUMENT:
        return errors.InvalidRequestError(details, trailers.get(PARAM_TRAILER))
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        if RETRY_TRAILER not in trailers:  # gRPC itself uses this code, for a message that is too large.
            return errors.InvalidRequestError(f"the request is too large: {details}")
        return errors.OverloadedError(details, int(trailers[RETRY_TRAILER]) / 1000)
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        if "HTTP/2" in details or "http1" in details:
            details = "that port does not speak gRPC, and may be the HTTP one"
        elif "CERTIFICATE_VERIFY_FAILED" in details or "Hostname Verification" in details:
            details = "its certificate is not from a trusted authority, or is not for that host name"
        elif "Connection refused" in details:
            details = "nothing listens there (connection refused)"
        elif "WRONG_VERSION_NUMBER" in details:
            details = "it does not speak TLS"
        elif "failed to connect" in details and ("Socket closed" in details or "reset by peer" in details):
            details = "it closed the connection at once, as a server with TLS does to a client without tls=True"
        return errors.UnavailableError(f"the server at {address} is unavailable: {details}")
    kind = next((kind for kind, known in STATUS_CODES.items() if known == code), None)
    return kind(details) if kind else errors.InternalError(f"{code.name}: {details}")
