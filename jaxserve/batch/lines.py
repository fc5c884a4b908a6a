"""Reads one line of OpenAI's batch format, and writes the line of its result."""

import re
import reprlib
from typing import Any, NamedTuple

import msgspec

from jaxserve.api.http.body import json_line
from jaxserve_client.wire import MAX_MESSAGE_BYTES

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses")
MAX_LINE_BYTES = MAX_MESSAGE_BYTES + 2**16  # It has room for the largest body of HTTP, and the fields around it.

_LEADING_CUSTOM_ID = re.compile(rb'\{\s*"custom_id"\s*:\s*"([ !#-\[\]-~]{1,1024})"')


class InputLine(NamedTuple):
    """A line that is not blank."""

    position: int  # Its place among such lines, from 0, and so that of its result.
    number: int  # As an editor shows it.
    data: bytes  # Of a line that is too long, this is only the start.


class BatchRequest(NamedTuple):
    custom_id: str
    url: str
    body: bytes


class LineError(Exception):
    """A line is not a request that a route could be given."""

    def __init__(self, code: str, line: InputLine, problem: str, custom_id: str | None = None) -> None:
        super().__init__(f"line {line.number} {problem}")
        self.code = code
        self.custom_id = custom_id


class BatchResponse(msgspec.Struct):
    """What the HTTP route would have answered."""

    status_code: int
    request_id: str
    body: msgspec.Raw


class BatchResult(msgspec.Struct):
    """A line of the output. One that failed has an `error`, and also a `response` if it reached its route."""

    id: str
    custom_id: str | None
    response: BatchResponse | None
    error: dict[str, str] | None


class _Fields(msgspec.Struct):
    custom_id: Any = None
    method: Any = "POST"
    url: Any = None
    body: msgspec.Raw = msgspec.Raw()  # The route parses it.


def parse_request(line: InputLine) -> BatchRequest:
    """Raises LineError for a mistake outside the body."""
    if len(line.data) > MAX_LINE_BYTES:
        match = _LEADING_CUSTOM_ID.match(line.data)
        custom_id = match[1].decode() if match else None
        raise LineError("line_too_long", line, f"is too long: a body may have {MAX_MESSAGE_BYTES} bytes", custom_id)
    try:
        fields = msgspec.json.decode(line.data, type=_Fields)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise LineError("invalid_json_line", line, f"is not a JSON object in UTF-8 ({error})") from None

    custom_id = fields.custom_id
    if custom_id is None:
        raise LineError("invalid_custom_id", line, "has no custom_id")
    if not isinstance(custom_id, str) or not custom_id:
        problem = f"has the custom_id {reprlib.repr(custom_id)}, which must be a string that is not empty"
        raise LineError("invalid_custom_id", line, problem)
    if fields.method != "POST":
        raise LineError("invalid_method", line, f"has the method {reprlib.repr(fields.method)}, not POST", custom_id)
    url = str(fields.url).removesuffix("/")
    if url not in URLS:
        problem = f"has the url {reprlib.repr(fields.url)}, which is not one of {', '.join(URLS)}"
        raise LineError("invalid_url", line, problem, custom_id)
    if not fields.body:
        raise LineError("missing_body", line, "has no body", custom_id)
    return BatchRequest(custom_id, url, bytes(fields.body))


def encode_result(result: BatchResult) -> bytes:
    return json_line(result) + b"\n"
