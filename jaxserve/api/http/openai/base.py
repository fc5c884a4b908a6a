"""What completions and chat completions share: the request's common fields, and a reply sent whole or as events."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import msgspec
from aiohttp import web

from jaxserve.api.http.body import Body, read_body, size
from jaxserve.api.http.caller import caller_of
from jaxserve.api.http.openai.errors import error_body
from jaxserve.frontend.frontend import Frontend
from jaxserve.frontend.outputs.request_stream import KEEP_ALIVE, RequestStream, count_logprobs
from jaxserve.threads import off_loop_if_long
from jaxserve_client import checks
from jaxserve_client.errors import JaxserveError
from jaxserve_client.replies import Chunk, Logprob, Usage, join
from jaxserve_client.requests import REQUEST_KEYWORDS, CheckedPrompt, Request, checked_request

Json = dict[str, Any]

_SWITCHES = ("stream", "echo", "return_token_ids", "return_tokens_as_token_ids")
_COMMON_FIELDS = ("stream_options", "max_completion_tokens")


class OpenAiReply(ABC):
    """One request, and its answer."""

    FIELDS: ClassVar[Sequence[str]]  # Beside the common ones.
    PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, frontend: Frontend, body: Body, request_id: str) -> None:
        self._frontend = frontend
        self._streams, self._echo, self._with_ids, self._ids_as_text = (
            checks.switch(name, body.get(name, False)) for name in _SWITCHES
        )
        options = checks.json_object("stream_options", body.get("stream_options", {}))
        if options and not self._streams:
            raise checks.invalid("stream_options", "is allowed only with stream: true")
        self._with_usage, self._usage_always = (
            options.get(name) is not None and checks.switch(f"stream_options.{name}", options[name])
            for name in ("include_usage", "continuous_usage_stats")
        )
        keywords = {name: body[name] for name in REQUEST_KEYWORDS if name in body} | {"request_id": request_id}
        if "max_completion_tokens" in body:
            keywords["max_tokens"] = checks.whole(1)("max_completion_tokens", body["max_completion_tokens"])
        self._request: Request = checked_request(self._read(body, keywords), keywords, echo=self._echo)
        self._generation: RequestStream

    @classmethod
    async def answer(cls, frontend: Frontend, http: web.Request) -> web.StreamResponse:
        body = await read_body(http, {*REQUEST_KEYWORDS, *_SWITCHES, *_COMMON_FIELDS, *cls.FIELDS})
        caller = caller_of(http)
        if "request_id" in body and not caller.id_is_from_header:
            caller.request_id = checks.identifier("request_id", body["request_id"])
        reply = await off_loop_if_long(size(http), partial(cls, frontend, body, caller.request_id))
        hang_up = http.transport.abort if reply._streams and http.transport else None
        async with frontend.generate(reply._request, hang_up, api_key=caller.api_key) as reply._generation:
            await reply._begin()
            return await (reply._send_events(http) if reply._streams else reply._send_whole())

    @abstractmethod
    def _read(self, body: Body, keywords: Json) -> Sequence[CheckedPrompt]:
        """Returns the prompts, and changes the keywords where this route spells or defaults them in its own way."""

    async def _begin(self) -> None:  # noqa: B027  Not every route has something to do.
        """Runs once the request is accepted."""

    def _opening(self) -> list[Json]:
        """Events before any token."""
        return []

    @abstractmethod
    def _content(self, chunk: Chunk) -> Json:
        """The fields of one event, or with `chunk` a whole choice, of a reply that has this choice alone."""

    def _choice(self, chunk: Chunk) -> Json:
        ending = {"finish_reason": chunk.finish_reason, "stop_reason": chunk.stop_reason}
        return {"index": chunk.index, **ending, "token_ids": chunk.token_ids if self._with_ids else None}

    def _token(self, logprob: Logprob) -> str:
        return f"token_id:{logprob.token_id}" if self._ids_as_text else logprob.text

    def _head(self, kind: str) -> Json:
        model = self._request.model or self._frontend.config.model_names[0]
        return {
            "id": f"{self.PREFIX}-{self._generation.id}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    async def _send_whole(self) -> web.Response:
        reply = join([chunk async for chunk in self._generation])

        def encode() -> bytes:
            parts = [self._content(choice) for choice in reply.choices]
            choices = [choice for part in parts for choice in part["choices"]]
            return msgspec.json.encode(
                self._head(self.OBJECT) | parts[0] | {"choices": choices, "usage": _usage(reply.usage)}
            )

        body = await off_loop_if_long(sum(map(count_logprobs, reply.choices)), encode)
        return web.Response(body=body, content_type="application/json")

    async def _send_events(self, http: web.Request) -> web.StreamResponse:
        headers = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}
        response = web.StreamResponse(headers=headers | {"X-Accel-Buffering": "no"})
        head, generation = self._head(self.CHUNK_OBJECT), self._generation

        async def send(content: Json, *, usage: bool = self._with_usage and self._usage_always) -> None:
            counted = {"usage": _usage(generation.usage) if usage else None} if self._with_usage else {}
            await response.write(_event(head | content | counted))

        await response.prepare(http)
        try:
            for content in self._opening():
                await send(content)
            async for chunk in generation:
                if chunk is KEEP_ALIVE:
                    await response.write(b": keep-alive\n\n")
                else:
                    await send(await off_loop_if_long(count_logprobs(chunk), partial(self._content, chunk)))
            if self._with_usage:
                await send({"choices": []}, usage=True)
        except JaxserveError as error:
            self._frontend.metrics.on_error(error)
            await response.write(_event(error_body(error)))
        await response.write_eof(b"data: [DONE]\n\n")
        return response


def _event(content: Json) -> bytes:
    # Some clients split lines as Python's `splitlines` does, at these characters too.
    data = msgspec.json.encode(content)
    for character in () if data.isascii() else "\x85\u2028\u2029":
        data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: " + data + b"\n\n"


def _usage(usage: Usage) -> Json:
    counts = {name: getattr(usage, name) for name in ("prompt_tokens", "completion_tokens", "total_tokens")}
    return counts | {"prompt_tokens_details": {"cached_tokens": usage.cached_tokens}}


def prompt_logprobs(logprobs: Sequence[Logprob]) -> msgspec.Raw:
    """Encodes them in vLLM's shape: for each position but the first, a map from token ids, the prompt's own first."""

    def entry(each: Logprob) -> Json:
        return {"logprob": each.logprob, "rank": each.rank, "decoded_token": each.text}

    positions = ({str(each.token_id): entry(each) for each in (own, *own.top)} for own in logprobs[1:])
    return msgspec.Raw(msgspec.json.encode([None, *positions]))
