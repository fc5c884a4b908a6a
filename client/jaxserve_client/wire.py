"""Translates requests, replies and errors to protobuf and back, for the SDK and the server alike."""

from dataclasses import asdict, fields
from typing import Any

import grpc

from jaxserve_client import errors
from jaxserve_client.replies import Chunk, FinishReason, ModelInfo, Usage
from jaxserve_client.requests import Chat, CheckedPrompt, Prompt, Request, checked_request
from jaxserve_client.v1 import inference_pb2 as pb

MAX_MESSAGE_BYTES = 16 * 2**20
RETRY_TRAILER = "grpc-retry-pushback-ms"

STATUS_CODES: dict[type[errors.JaxserveError], grpc.StatusCode] = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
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
}
_FINISH_NAMES = {number: name for name, number in _FINISH_REASONS.items()}


def encode_prompt(prompt: CheckedPrompt) -> dict[str, Any]:
    """The one field of a message's `prompt`."""
    if isinstance(prompt, str):
        return {"text": prompt}
    return {"chat": asdict(prompt)} if isinstance(prompt, Chat) else {"token_ids": {"ids": prompt}}


def decode_prompt(message: pb.GenerateRequest | pb.TokenizeRequest) -> Prompt:
    kind = message.WhichOneof("prompt")
    if kind is None:
        choices = ", ".join(choice.name for choice in message.DESCRIPTOR.oneofs_by_name["prompt"].fields)
        raise errors.InvalidRequestError(f"the request has no prompt; set one of {choices}")
    if kind == "chat":
        return [{"role": turn.role, "content": turn.content} for turn in message.chat.messages]
    return message.text if kind == "text" else list(getattr(message, kind).ids)


def encode_request(request: Request) -> pb.GenerateRequest:
    sampling = pb.SamplingParams(**vars(request.sampling))
    return pb.GenerateRequest(**encode_prompt(request.prompt), sampling=sampling, model=request.model)


def decode_request(message: pb.GenerateRequest) -> Request:
    keywords = {field.name: value for field, value in message.sampling.ListFields()}
    for name in ("stop", "stop_token_ids"):
        keywords[name] = list(keywords.get(name, ()))
    return checked_request(decode_prompt(message), keywords, message.model or None)


def encode_chunk(chunk: Chunk) -> pb.GenerateResponse:
    message = pb.GenerateResponse(text=chunk.text, token_ids=chunk.token_ids)
    if chunk.usage:
        message.finish_reason = _FINISH_REASONS[chunk.finish_reason]
        message.usage.CopyFrom(pb.Usage(**asdict(chunk.usage)))
    if isinstance(chunk.stop_reason, str):
        message.stop_string = chunk.stop_reason
    elif chunk.stop_reason is not None:
        message.stop_token_id = chunk.stop_reason
    return message


def decode_chunk(message: pb.GenerateResponse) -> Chunk:
    if not message.finish_reason:
        return Chunk(message.text, list(message.token_ids))
    stop = message.WhichOneof("stop_reason")
    usage = Usage(message.usage.prompt_tokens, message.usage.completion_tokens, message.usage.cached_tokens)
    finish = _FINISH_NAMES.get(message.finish_reason, "stop")  # A later server may know more ways to stop.
    return Chunk(message.text, list(message.token_ids), finish, stop and getattr(message, stop), usage)


def decode_model_info(message: pb.GetModelInfoResponse) -> ModelInfo:
    values = {field.name: getattr(message, field.name) for field in fields(ModelInfo)}
    values["names"] = list(message.names)
    return ModelInfo(**values)


def decode_error(error: Any, address: str) -> errors.JaxserveError:
    code, details = error.code(), error.details() or error.code().name
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        pushback = next((value for key, value in error.trailing_metadata() or () if key == RETRY_TRAILER), None)
        if pushback is None:  # gRPC itself uses this code, for a message that is too large.
            return errors.InvalidRequestError(f"the request is too large: {details}")
        return errors.OverloadedError(details, int(pushback) / 1000)
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return errors.UnavailableError(f"the server at {address} is unavailable: {details}")
    kind = next((kind for kind, known in STATUS_CODES.items() if known == code), None)
    return kind(details) if kind else errors.InternalError(f"{code.name}: {details}")
