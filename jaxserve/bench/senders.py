"""Streams one request and times it: over the OpenAI HTTP API of any server, or over jaxserve's gRPC."""

import contextlib
import ssl
import time
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec

from jaxserve.bench.load import RequestFailed, Send, Timing
from jaxserve.bench.prompts import Prompt
from jaxserve_client import AsyncClient, JaxserveError

Json = dict[str, Any]


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: Json | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


@contextlib.asynccontextmanager
async def over_grpc(client: AsyncClient, fields: Json) -> AsyncIterator[tuple[str, Send]]:
    """Gives the model's name too. `fields` go into every request, where None leaves one out."""

    async def send(prompt: Any, output: int, timing: Timing) -> None:
        try:
            async for chunk in client.stream(prompt, **{"max_tokens": output} | fields):
                if chunk.token_ids:
                    timing.arrivals.append(time.perf_counter())
                if chunk.usage:
                    timing.input_tokens, timing.output_tokens = chunk.usage.prompt_tokens, chunk.usage.completion_tokens
        except (JaxserveError, TypeError) as error:
            raise RequestFailed(str(error)) from None

    async with client:
        try:
            names = (await client.model_info()).names
        except JaxserveError as error:
            raise RequestFailed(str(error)) from None
        yield fields.get("model") or names[0], send


@contextlib.asynccontextmanager
async def over_http(
    root: str, fields: Json, *, chat: bool = False, key: str | None = None, tls: ssl.SSLContext | None = None
) -> AsyncIterator[tuple[str, Send]]:
    """`root` ends in /v1. Each request has a connection of its own, since a server may close an idle one."""

    async def send(prompt: Prompt, output: int, timing: Timing) -> None:
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        body: Json = {"messages": turns} if chat else {"prompt": prompt}
        body |= {"max_tokens": output, "stream": True, "stream_options": {"include_usage": True}} | fields
        body = {name: value for name, value in (body | {"model": model}).items() if value is not None}
        async with _reply(session, f"{root}/{'chat/' * chat}completions", body) as reply:
            await _follow(reply, timing)

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=tls or True),
        timeout=aiohttp.ClientTimeout(sock_connect=60),
        headers={"Authorization": f"Bearer {key}"} if key else None,
        read_bufsize=2**22,  # A line of the stream must fit.
    ) as session:
        model = fields.get("model") or await _first_model(session, root)
        yield model, send


@contextlib.asynccontextmanager
async def _reply(session: aiohttp.ClientSession, url: str, body: Json | None) -> AsyncIterator[aiohttp.ClientResponse]:
    try:
        async with session.request("POST" if body else "GET", url, json=body, allow_redirects=False) as reply:
            if reply.status != 200:
                raise RequestFailed(f"HTTP {reply.status} from {url}: {_message(await reply.content.read(4096))}")
            yield reply
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
        if "Bad status line" in str(error):
            raise RequestFailed(f"{url}: that port does not speak HTTP, and may be the gRPC one") from None
        raise RequestFailed(f"{url}: {' '.join(str(error).split())[:200] or type(error).__name__}") from None
    except (msgspec.DecodeError, LookupError, TypeError, ValueError) as error:
        raise RequestFailed(f"{url} does not answer as OpenAI's API does ({error})") from None


async def _first_model(session: aiohttp.ClientSession, root: str) -> str:
    async with _reply(session, f"{root}/models", None) as reply:
        return str(msgspec.json.decode(await reply.read())["data"][0]["id"])


async def _follow(reply: aiohttp.ClientResponse, timing: Timing) -> None:
    complete, empty = False, []
    async for line in reply.content:
        if not line.startswith(b"data:") or not (data := line[5:].strip()):
            continue
        if data == b"[DONE]":
            complete = True
            break
        now, event = time.perf_counter(), _decode_event(data)
        if event.error or event.object == "error":
            raise RequestFailed(f"the stream ended in an error: {_message(data)}")
        choices = event.choices or ()
        for choice in choices:
            if choice.finish_reason in ("abort", "error"):
                raise RequestFailed(f"the stream ended with finish_reason {choice.finish_reason}")
            complete = complete or bool(choice.finish_reason)
        if any(map(_has_text, choices)):
            timing.arrivals.append(now)
        elif choices:
            empty.append(now)
        if event.usage:
            timing.input_tokens, timing.output_tokens = event.usage.prompt_tokens, event.usage.completion_tokens
    if not complete:
        streamed = reply.content_type == "text/event-stream"
        raise RequestFailed(
            "the stream was cut off" if streamed else f"the reply is {reply.content_type}, not a stream"
        )
    timing.arrivals = timing.arrivals or empty[-1:]  # Its tokens have no text, and only its end shows them.


def _has_text(choice: _Choice) -> bool:
    """Servers open a turn, keep a stream alive and end it with empty chunks, so those show no token."""
    return bool(choice.text or any(value for name, value in (choice.delta or {}).items() if name != "role"))


def _message(body: bytes) -> str:
    try:
        given = msgspec.json.decode(body)
        text = str(given.get("error", given)["message"])
    except (msgspec.DecodeError, AttributeError, LookupError, TypeError, ValueError):
        text = body.decode(errors="replace")
    return "".join(filter(str.isprintable, " ".join(text.split())))[:300]
