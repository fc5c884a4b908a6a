"""Sends one streamed request and times its chunks, over any server's OpenAI API or over jaxserve's gRPC."""

import contextlib
import ssl
import time
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec

from jaxserve.bench.failures import FailureKind, RequestFailed, kind_of_http_error, kind_of_sdk_error
from jaxserve.bench.load import Send, Timing
from jaxserve.bench.prompts import BenchPrompt, as_chat
from jaxserve_client import AsyncClient, JaxserveError


class _EventChoice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None


class _EventUsage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _StreamEvent(msgspec.Struct):
    """The fields of a server-sent event that the benchmark reads."""

    choices: list[_EventChoice] | None = None
    usage: _EventUsage | None = None
    error: Any = None
    object: str | None = None


_decode_event = msgspec.json.Decoder(_StreamEvent).decode


@contextlib.asynccontextmanager
async def over_grpc(client: AsyncClient, fields: dict[str, Any]) -> AsyncIterator[tuple[str, Send]]:
    """Yields the model's name and a `Send`. `fields` go into every request, except those whose value is None."""

    async def send(prompt: BenchPrompt, output_len: int, timing: Timing) -> None:
        keywords = {"max_tokens": output_len, **fields}
        try:
            async for chunk in client.stream(prompt, **keywords):
                if chunk.token_ids:
                    timing.arrivals.append(time.perf_counter())
                if chunk.usage:
                    timing.input_tokens = chunk.usage.prompt_tokens
                    timing.output_tokens = chunk.usage.completion_tokens
        except (JaxserveError, TypeError) as error:
            raise RequestFailed(str(error), kind_of_sdk_error(error)) from None

    async with client:
        try:
            info = await client.model_info()
        except JaxserveError as error:
            raise RequestFailed(str(error), kind_of_sdk_error(error)) from None
        model = fields.get("model") or info.names[0]
        yield model, send


@contextlib.asynccontextmanager
async def over_http(
    base_url: str,
    fields: dict[str, Any],
    *,
    chat: bool = False,
    key: str | None = None,
    tls: ssl.SSLContext | None = None,
) -> AsyncIterator[tuple[str, Send]]:
    """Works like `over_grpc`, for an OpenAI API. `base_url` ends in /v1."""
    url = f"{base_url}/chat/completions" if chat else f"{base_url}/completions"

    async def send(prompt: BenchPrompt, output_len: int, timing: Timing) -> None:
        prompt_field = {"messages": as_chat(prompt)} if chat else {"prompt": prompt}
        body = {
            **prompt_field,
            "max_tokens": output_len,
            "stream": True,
            "stream_options": {"include_usage": True},
            **fields,
            "model": model,
        }
        body = {name: value for name, value in body.items() if value is not None}
        async with _request(session, "POST", url, body) as response:
            await _read_events(response, timing)

    async with aiohttp.ClientSession(
        # Each request gets its own connection, because a server may close an idle one.
        connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=tls or True),
        timeout=aiohttp.ClientTimeout(sock_connect=60),
        headers={"Authorization": f"Bearer {key}"} if key else None,
        read_bufsize=2**22,  # A whole line of the stream must fit.
    ) as session:
        model = fields.get("model") or await _first_model(session, base_url)
        yield model, send


@contextlib.asynccontextmanager
async def _request(
    session: aiohttp.ClientSession, method: str, url: str, body: dict[str, Any] | None = None
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Yields a 200 response. Any failure, including one in reading it within the block, becomes RequestFailed."""
    try:
        async with session.request(method, url, json=body, allow_redirects=False) as response:
            if response.status != 200:
                message, param = _parse_error(await response.content.read(4096))
                kind = kind_of_http_error(response.status, param)
                raise RequestFailed(f"HTTP {response.status} from {url}: {message}", kind)
            yield response
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
        raise _connection_failure(url, error) from None
    except (msgspec.DecodeError, LookupError, TypeError, ValueError) as error:
        raise RequestFailed(f"{url} does not answer as OpenAI's API does ({error})") from None


def _connection_failure(url: str, error: Exception) -> RequestFailed:
    if "Bad status line" in str(error):  # aiohttp has no type for this.
        return RequestFailed(f"{url}: that port does not speak HTTP, and may be the gRPC one", FailureKind.NOT_HTTP)
    kind = FailureKind.OTHER
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        kind = FailureKind.BAD_CERTIFICATE
    elif isinstance(error, aiohttp.ClientConnectorError):
        kind = FailureKind.HTTP_UNREACHABLE
    elif isinstance(error, aiohttp.ServerDisconnectedError) and url.startswith("http://"):
        kind = FailureKind.HTTP_DISCONNECTED
    reason = _one_line(str(error))[:200] or type(error).__name__
    return RequestFailed(f"{url}: {reason}", kind)


async def _first_model(session: aiohttp.ClientSession, base_url: str) -> str:
    async with _request(session, "GET", f"{base_url}/models") as response:
        listing = msgspec.json.decode(await response.read())
        return str(listing["data"][0]["id"])


async def _read_events(response: aiohttp.ClientResponse, timing: Timing) -> None:
    """Reads a stream of server-sent events to its end, and records its arrivals and usage."""
    is_complete = False
    empty_arrivals = []
    async for line in response.content:
        if not line.startswith(b"data:"):
            continue
        data = line.removeprefix(b"data:").strip()
        if not data:
            continue
        if data == b"[DONE]":
            is_complete = True
            break
        now = time.perf_counter()
        event = _decode_event(data)
        if event.error or event.object == "error":
            message, _ = _parse_error(data)
            raise RequestFailed(f"the stream ended in an error: {message}")

        choices = event.choices or ()
        for choice in choices:
            if choice.finish_reason in ("abort", "error"):
                raise RequestFailed(f"the stream ended with finish_reason {choice.finish_reason}")
            if choice.finish_reason:
                is_complete = True
        if any(map(_has_text, choices)):
            timing.arrivals.append(now)
        elif choices and not any(map(_only_names_role, choices)):
            empty_arrivals.append(now)
        if event.usage:
            timing.input_tokens = event.usage.prompt_tokens
            timing.output_tokens = event.usage.completion_tokens

    if not is_complete:
        if response.content_type != "text/event-stream":
            raise RequestFailed(f"the reply is {response.content_type}, not a stream")
        raise RequestFailed("the stream was cut off")
    if not timing.arrivals:  # No token had any text, as on a server with dummy weights and no tokenizer.
        timing.arrivals += empty_arrivals


def _has_text(choice: _EventChoice) -> bool:
    """Whether a choice shows a token. Servers send empty ones for the role, as keep-alives and at the end."""
    if choice.text:
        return True
    if not choice.delta:
        return False
    return any(value for name, value in choice.delta.items() if name != "role")


def _only_names_role(choice: _EventChoice) -> bool:
    """Whether a choice with no text opens a chat's reply, which may be long before its first token."""
    return not choice.finish_reason and bool(choice.delta and choice.delta.get("role"))


def _parse_error(body: bytes) -> tuple[str, object]:
    """Returns an error's message, made safe to print, and the field that it names, if any."""
    try:
        decoded = msgspec.json.decode(body)
        error = decoded.get("error", decoded)  # Some servers do not nest it.
        message = str(error["message"])
        param = error.get("param")
    except (msgspec.DecodeError, AttributeError, LookupError, TypeError, ValueError):
        message = body.decode(errors="replace")
        param = None
    printable = "".join(character for character in _one_line(message) if character.isprintable())
    return printable[:300], param


def _one_line(text: str) -> str:
    return " ".join(text.split())
