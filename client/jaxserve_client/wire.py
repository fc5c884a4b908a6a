"""Translates requests and replies to protobuf and back, for both the SDK and the server."""

import json
from dataclasses import asdict, fields, replace
from typing import Any

from google.protobuf.message import Message as ProtoMessage

from jaxserve_client import checks
from jaxserve_client.embeddings import EMBEDDING_KEYWORDS, checked_embedding_request
from jaxserve_client.keywords import PromptOptions
from jaxserve_client.replies import Chunk, FinishReason, Logprob, ModelInfo, ToolCall, Usage
from jaxserve_client.requests import Chat, CheckedPrompt, CheckedRequest, checked_chat, checked_prompt, checked_request
from jaxserve_client.structured_outputs import OutputConstraint
from jaxserve_client.v1 import inference_pb2 as pb

MAX_MESSAGE_BYTES = 16 * 2**20
SEED_HEADER = "jaxserve-seed"

_FINISH_REASON_NUMBERS: dict[FinishReason | None, Any] = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}
_FINISH_REASON_NAMES = {number: name for name, number in _FINISH_REASON_NUMBERS.items()}


def metadata_dict(metadata: Any) -> dict[str, Any]:
    """Returns gRPC headers or trailers as a dict. `dict()` would not do, since asyncio's are not a true mapping."""
    if not metadata:
        return {}
    return {key: value for key, value in metadata}  # noqa: C416


def _set_fields(message: ProtoMessage) -> dict[str, Any]:
    """Returns the fields that are set in a message, by name."""
    return {field.name: value for field, value in message.ListFields()}


# The SDK encodes requests.


def encode_request(request: CheckedRequest) -> pb.GenerateRequest:
    [prompt] = request.prompts
    tool_choice = request.tool_choice
    return pb.GenerateRequest(
        **encode_prompt(prompt, request.options),
        sampling=pb.SamplingParams(**vars(request.sampling)),
        model=request.model,
        request_id=request.request_id,
        resume=[{"ids": token_ids} for token_ids in request.resume],
        structured_outputs=_encode_constraint(request.constraint),
        tool_choice=None if tool_choice.mode == "auto" else tool_choice.mode,
        tool_name=tool_choice.name,
        parallel_tool_calls=tool_choice.parallel,
        allowed_tools=tool_choice.allowed,
    )


def encode_prompt(prompt: CheckedPrompt, options: PromptOptions) -> dict[str, Any]:
    """Returns the fields that GenerateRequest and TokenizeRequest share."""
    prompt_options = dict(vars(options))
    prompt_options["tools"] = [vars(tool) for tool in options.tools]
    template_kwargs = options.chat_template_kwargs
    prompt_options["chat_template_kwargs"] = json.dumps(template_kwargs) if template_kwargs else None
    if isinstance(prompt, str):
        return {"text": prompt, "prompt_options": prompt_options}
    if isinstance(prompt, Chat):
        return {"chat": asdict(prompt), "prompt_options": prompt_options}
    return {"token_ids": {"ids": prompt}, "prompt_options": prompt_options}


def encode_embed_request(request: CheckedRequest) -> pb.EmbedRequest:
    assert request.embedding
    inputs = [{"text": each} if isinstance(each, str) else {"token_ids": {"ids": each}} for each in request.prompts]
    values = vars(request) | vars(request.sampling) | vars(request.options) | vars(request.embedding)
    return pb.EmbedRequest(inputs=inputs, **{name: values[name] for name in EMBEDDING_KEYWORDS})


def _encode_constraint(constraint: OutputConstraint | None) -> dict[str, Any] | None:
    if constraint is None:
        return None
    value: Any = constraint.text
    if constraint.kind == "choice":
        value = {"choices": json.loads(constraint.text)}
    return {
        constraint.kind: value,
        "whitespace_pattern": constraint.whitespace,
        "disable_additional_properties": constraint.disable_additional_properties,
        "strict": constraint.strict,
    }


# The server decodes them into keywords, so that they pass the same checks as HTTP's and Python's.


def decode_request(message: pb.GenerateRequest) -> CheckedRequest:
    prompt, keywords = decode_prompt(message)
    keywords.update(_set_fields(message.sampling))
    keywords["model"] = message.model or None
    keywords["request_id"] = message.request_id or None
    keywords["structured_outputs"] = _decode_structured_outputs(message.structured_outputs)
    keywords["tool_choice"] = _decode_tool_choice(message)
    if message.HasField("parallel_tool_calls"):
        keywords["parallel_tool_calls"] = message.parallel_tool_calls
    resume = [checks.token_ids("resume", choice.ids) for choice in message.resume]
    request = checked_request([prompt], keywords)
    return replace(request, resume=resume)


def decode_embed_request(message: pb.EmbedRequest) -> CheckedRequest:
    keywords = _set_fields(message)
    inputs = [each.text if each.HasField("text") else each.token_ids.ids for each in keywords.pop("inputs", ())]
    return checked_embedding_request(inputs, keywords)


def decode_prompt(message: pb.GenerateRequest | pb.TokenizeRequest) -> tuple[CheckedPrompt, dict[str, Any]]:
    """Returns the prompt, and its options as keywords."""
    keywords = _set_fields(message.prompt_options)
    if "chat_template_kwargs" in keywords:
        keywords["chat_template_kwargs"] = checks.parsed_json("chat_template_kwargs", keywords["chat_template_kwargs"])
    if "tools" in keywords:
        keywords["tools"] = [{"function": _set_fields(tool)} for tool in keywords["tools"]]

    field_name = message.WhichOneof("prompt")
    if field_name is None:
        names = [field.name for field in message.DESCRIPTOR.oneofs_by_name["prompt"].fields]
        raise checks.invalid("prompt", f"is missing; set one of {', '.join(names)}")
    if field_name == "chat":
        messages = [_decode_chat_message(chat_message) for chat_message in message.chat.messages]
        return checked_chat(messages), keywords
    if field_name == "text":
        return checked_prompt(message.text), keywords
    assert isinstance(message, pb.GenerateRequest)
    return checked_prompt(message.token_ids.ids), keywords


def _decode_chat_message(message: pb.ChatMessage) -> dict[str, Any]:
    decoded = _set_fields(message)
    decoded["content"] = message.content  # Protobuf counts an empty string as not set.
    decoded["tool_calls"] = [_decode_tool_call(call).as_dict() for call in message.tool_calls]
    return decoded


def _decode_structured_outputs(message: pb.StructuredOutputs) -> dict[str, Any]:
    decoded = _set_fields(message)
    if "choice" in decoded:
        decoded["choice"] = message.choice.choices
    return decoded


def _decode_tool_choice(message: pb.GenerateRequest) -> str | dict[str, Any]:
    if message.allowed_tools and not message.tool_name:
        tools = [{"function": {"name": name}} for name in message.allowed_tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": message.tool_choice, "tools": tools}}
    if not message.tool_name:
        return message.tool_choice
    if message.tool_choice not in ("", "required"):
        raise checks.wrong_value("tool_choice", "required or empty, since tool_name is set", message.tool_choice)
    return {"function": {"name": message.tool_name}}


# The server encodes replies.


class ChunkEncoder:
    """Encodes the chunks of one stream. Its choices all carry the same prompt logprobs, which are encoded once."""

    def __init__(self) -> None:
        self._prompt_logprobs = b""  # A serialized GenerateResponse that has only that field.

    def encode(self, chunk: Chunk) -> pb.GenerateResponse:
        message = _encode_chunk(chunk)
        if chunk.prompt_logprobs:
            if not self._prompt_logprobs:
                logprobs = map(_encode_logprob, chunk.prompt_logprobs)
                self._prompt_logprobs = pb.GenerateResponse(prompt_logprobs=logprobs).SerializeToString()
            message.MergeFromString(self._prompt_logprobs)
        return message


def _encode_chunk(chunk: Chunk) -> pb.GenerateResponse:
    message = pb.GenerateResponse(text=chunk.text, token_ids=chunk.token_ids, index=chunk.index)
    if chunk.reasoning:
        message.reasoning = chunk.reasoning
    if chunk.logprobs:
        message.logprobs.extend(map(_encode_logprob, chunk.logprobs))
    if chunk.tool_calls:
        for call in chunk.tool_calls:
            message.tool_calls.add(id=call.id, name=call.name, arguments=call.arguments, index=call.index)
    if chunk.usage:
        message.finish_reason = _FINISH_REASON_NUMBERS[chunk.finish_reason]
        message.usage.CopyFrom(pb.Usage(**asdict(chunk.usage)))
    if isinstance(chunk.stop_reason, str):
        message.stop_string = chunk.stop_reason
    elif chunk.stop_reason is not None:
        message.stop_token_id = chunk.stop_reason
    return message


def _encode_logprob(logprob: Logprob) -> pb.Logprob:
    return pb.Logprob(
        token_id=logprob.token_id,
        piece=logprob.piece,
        logprob=logprob.logprob,
        rank=logprob.rank,
        top=map(_encode_logprob, logprob.top),
    )


# The SDK decodes them.


def decode_chunk(message: pb.GenerateResponse, prompt_logprobs: list[Logprob] | None = None) -> Chunk:
    """Decodes one response. If another choice has brought `prompt_logprobs`, they are not decoded again."""
    if not message.prompt_logprobs:
        prompt_logprobs = None
    elif prompt_logprobs is None:
        prompt_logprobs = list(map(_decode_logprob, message.prompt_logprobs))
    usage = None
    if message.finish_reason:
        counts = message.usage
        usage = Usage(counts.prompt_tokens, counts.completion_tokens, counts.cached_tokens, counts.reasoning_tokens)
    stop_field = message.WhichOneof("stop_reason")
    return Chunk(
        text=message.text,
        token_ids=list(message.token_ids),
        finish_reason=_FINISH_REASON_NAMES.get(message.finish_reason, "stop"),  # A newer server may know more reasons.
        stop_reason=getattr(message, stop_field) if stop_field else None,
        usage=usage,
        index=message.index,
        logprobs=list(map(_decode_logprob, message.logprobs)) or None,
        prompt_logprobs=prompt_logprobs,
        tool_calls=list(map(_decode_tool_call, message.tool_calls)) or None,
        reasoning=message.reasoning,
    )


def _decode_logprob(message: pb.Logprob) -> Logprob:
    logprob = message.logprob if message.HasField("logprob") else None
    top = tuple(map(_decode_logprob, message.top))
    return Logprob(message.token_id, message.piece, logprob, message.rank, top)


def _decode_tool_call(message: pb.ToolCall) -> ToolCall:
    return ToolCall(message.id, message.name, message.arguments, message.index)


def decode_embeddings(message: pb.EmbedResponse) -> list[list[float]]:
    return [list(embedding.values) for embedding in message.embeddings]


def decode_model_info(message: pb.GetModelInfoResponse) -> ModelInfo:
    values = {field.name: getattr(message, field.name) for field in fields(ModelInfo)}
    values["names"] = list(message.names)
    values["adapters"] = list(message.adapters)
    return ModelInfo(**values)
