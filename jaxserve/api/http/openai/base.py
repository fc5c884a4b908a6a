"""Holds what completions and chat completions share: the common fields, and sending the reply whole or streamed."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

import msgspec
from aiohttp import web

from jaxserve.api.http.body import JsonObject, body_cost, data_cost, parse_body, read_body, read_flag, refuse_streaming
from jaxserve.api.http.caller import Caller, caller_of
from jaxserve.api.http.errors import ErrorInfo
from jaxserve.api.http.openai.errors import openai_error_body
from jaxserve.api.http.openai.fields import OPENAI_FIELD_RULES
from jaxserve.api.http.sse import data_event, disconnector, stream_events
from jaxserve.frontend.frontend import Frontend
from jaxserve.frontend.outputs.request_stream import RequestStream, count_logprobs
from jaxserve.threads import off_loop_if_long
from jaxserve_client import checks
from jaxserve_client.replies import Chunk, Logprob, Reply, Usage, join
from jaxserve_client.requests import REQUEST_KEYWORDS, CheckedPrompt, checked_request

_COMMON_FIELDS = (
    *REQUEST_KEYWORDS,
    "stream",
    "stream_options",
    "max_completion_tokens",
    "echo",
    "return_token_ids",
    "return_tokens_as_token_ids",
)
_DONE_EVENT = b"data: [DONE]\n\n"
_LOWEST_LOGPROB = -9999.0


class OpenAiHandler(ABC):
    """Handles one generation request. It is also the `EventEncoder` of its streamed reply."""

    FIELDS: ClassVar[Sequence[str]]  # The route's fields, besides the common ones.
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]  # The `object` field of a whole reply.
    CHUNK_OBJECT: ClassVar[str]  # The `object` field of an event.

    # These are set once the front end has accepted the request.
    _stream: RequestStream
    _event_header: JsonObject

    @classmethod
    async def handle(cls, frontend: Frontend, http_request: web.Request) -> web.StreamResponse:
        body = await read_body(http_request, {*_COMMON_FIELDS, *cls.FIELDS}, OPENAI_FIELD_RULES)
        caller = caller_of(http_request)
        caller.take_id_from(body)
        # The constructor checks the body, which takes a while for a large one.
        cost = body_cost(http_request)
        handler = await off_loop_if_long(cost, cls, frontend, body, caller.request_id)
        return await handler._generate(http_request, caller)

    @classmethod
    async def answer(cls, frontend: Frontend, path: str, data: bytes, caller: Caller) -> bytes:
        """Works like `handle` for a line of a batch job, and returns the reply's body."""
        body = await parse_body(data, path, {*_COMMON_FIELDS, *cls.FIELDS}, OPENAI_FIELD_RULES)
        refuse_streaming(body)
        caller.take_id_from(body)
        handler = await off_loop_if_long(data_cost(data), cls, frontend, body, caller.request_id)
        return await handler._whole_reply(caller)

    def __init__(self, frontend: Frontend, body: JsonObject, request_id: str) -> None:
        self._frontend = frontend
        self._is_streaming = read_flag(body, "stream")
        self._echo = read_flag(body, "echo")
        self._return_token_ids = read_flag(body, "return_token_ids")
        self._tokens_as_ids = read_flag(body, "return_tokens_as_token_ids")

        stream_options = checks.json_object("stream_options", body.get("stream_options", {}))
        if stream_options and not self._is_streaming:
            raise checks.invalid("stream_options", "is allowed only with stream: true")
        self._include_usage = _read_stream_option(stream_options, "include_usage")
        self._continuous_usage = _read_stream_option(stream_options, "continuous_usage_stats")

        keywords = {name: body[name] for name in REQUEST_KEYWORDS if name in body}
        keywords["request_id"] = request_id
        if "max_completion_tokens" in body:
            check = checks.integer(1)
            keywords["max_tokens"] = check("max_completion_tokens", body["max_completion_tokens"])
        prompts = self._read_prompts(body, keywords)
        self._request = checked_request(prompts, keywords, echo=self._echo)

    async def _generate(self, http_request: web.Request, caller: Caller) -> web.StreamResponse:
        if not self._is_streaming:
            body = await self._whole_reply(caller)
            return web.Response(body=body, content_type="application/json")
        disconnect = disconnector(http_request)
        async with self._frontend.generate(self._request, caller.record, disconnect, api_key=caller.api_key) as stream:
            self._stream = stream
            await self._on_accepted()
            self._event_header = self._header(self.CHUNK_OBJECT)
            return await stream_events(http_request, stream, self)

    # Each route supplies these.

    @abstractmethod
    def _read_prompts(self, body: JsonObject, keywords: JsonObject) -> Sequence[CheckedPrompt]:
        """Returns the prompts, and edits the keywords that this route spells or defaults in its own way."""

    async def _on_accepted(self) -> None:  # noqa: B027  Not every route has something to do.
        """Runs once the front end has accepted the request, before any chunk is read."""

    def _opening_contents(self) -> list[JsonObject]:
        """Returns the fields of each event that comes before the first token."""
        return []

    @abstractmethod
    def _content(self, chunk: Chunk) -> JsonObject:
        """Returns `choices`, with this chunk as its one entry, and any other top-level fields that the chunk brings.

        For a reply that is not streamed, the chunk is a whole choice.
        """

    # A reply that is not streamed.

    async def _whole_reply(self, caller: Caller) -> bytes:
        generating = self._frontend.generate(self._request, caller.record, api_key=caller.api_key, seeds=caller.seeds)
        async with generating as stream:
            self._stream = stream
            await self._on_accepted()
            reply = join([chunk async for chunk in stream])
            num_logprobs = sum(map(count_logprobs, reply.choices))
            return await off_loop_if_long(num_logprobs, self._encode_reply, reply)

    def _encode_reply(self, reply: Reply) -> bytes:
        contents = [self._content(choice) for choice in reply.choices]
        body = self._header(self.OBJECT) | contents[0]  # The other top-level fields come from the first choice.
        body["choices"] = [content["choices"][0] for content in contents]
        body["usage"] = _usage_json(reply.usage)
        return msgspec.json.encode(body)

    # A streamed reply. `stream_events` calls the five public methods.

    def opening_events(self) -> Iterable[bytes]:
        return map(self._event, self._opening_contents())

    def chunk_events(self, chunk: Chunk) -> bytes:
        return self._event(self._content(chunk))

    def keep_alive_events(self) -> bytes:
        return b": keep-alive\n\n"

    def closing_events(self) -> bytes:
        if not self._include_usage:
            return _DONE_EVENT
        usage_only = {"choices": [], "usage": _usage_json(self._stream.usage)}
        return data_event(self._event_header | usage_only) + _DONE_EVENT

    def error_events(self, error: ErrorInfo) -> bytes:
        return data_event(openai_error_body(error)) + _DONE_EVENT

    def _event(self, content: JsonObject) -> bytes:
        event = self._event_header | content
        if self._include_usage:
            event["usage"] = _usage_json(self._stream.usage) if self._continuous_usage else None
        return data_event(event)

    # Parts of both.

    def _header(self, object_type: str) -> JsonObject:
        return {
            "id": f"{self.ID_PREFIX}-{self._stream.id}",
            "object": object_type,
            "created": int(time.time()),
            "model": self._request.model or self._frontend.config.model_names[0],
        }

    def _common_choice_fields(self, chunk: Chunk) -> JsonObject:
        return {
            "index": chunk.index,
            "finish_reason": chunk.finish_reason,
            "stop_reason": chunk.stop_reason,
            "token_ids": chunk.token_ids if self._return_token_ids else None,
        }

    def _token_text(self, logprob: Logprob) -> str:
        return f"token_id:{logprob.token_id}" if self._tokens_as_ids else logprob.text


def _read_stream_option(stream_options: JsonObject, name: str) -> bool:
    if stream_options.get(name) is None:
        return False
    return checks.boolean(f"stream_options.{name}", stream_options[name])


def _usage_json(usage: Usage) -> JsonObject:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def finite_logprob(entry: Logprob) -> float:
    """JSON has no infinity, so OpenAI's API has a floor for the logprob of a token that could not be sampled."""
    assert entry.logprob is not None
    return max(entry.logprob, _LOWEST_LOGPROB)


def encode_prompt_logprobs(logprobs: Sequence[Logprob]) -> msgspec.Raw:
    """Encodes prompt logprobs in vLLM's format.

    The first position is null. Each later one maps token ids to their logprobs, with the prompt's own token first.
    """
    positions: list[JsonObject | None] = [None]
    for prompt_token in logprobs[1:]:
        position = {}
        for entry in (prompt_token, *prompt_token.top):
            fields = {"logprob": entry.logprob, "rank": entry.rank, "decoded_token": entry.text}
            position[str(entry.token_id)] = fields
        positions.append(position)
    return msgspec.Raw(msgspec.json.encode(positions))
