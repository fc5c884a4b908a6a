"""Reads a request's JSON body, and applies an API's rules to the fields that the route does not use."""

import difflib
import logging
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec
from aiohttp import web

from jaxserve.threads import off_loop_if_long
from jaxserve_client.checks import boolean, invalid, parsed_json
from jaxserve_client.errors import InvalidRequestError

log = logging.getLogger("jaxserve")

JsonObject = dict[str, Any]

MAX_DEPTH = 64
_MAX_UNKNOWN_FIELDS = 256  # No more than this are checked for misspellings in a request, or ever named in the log.
_MAX_NAME_LENGTH = 64  # A longer unknown name is cut to this.
_NAME_CHECK_COST = 50  # Checking one name for a misspelling takes about as long as processing this many tokens.
_BYTES_PER_TOKEN = 32  # Parsing this many bytes takes about as long as processing one token.
_PRIORITY_HEADER = "X-Vllm-Priority"  # It overrides the field, so that a gateway can decide.
# Some readers split lines as Python's `splitlines` does, which breaks at these characters too.
_UNICODE_LINE_BREAKS = "\x85\u2028\u2029"

_logged_names: set[str] = set()


@dataclass(frozen=True)
class FieldRules:
    """Says how one API treats the fields that a route does not use."""

    # It takes the body and the route's own fields, and raises for a field that must not be ignored.
    refuse_unsupported: Callable[[JsonObject, Collection[str]], None]
    # These are not logged as unknown, nor taken for misspellings.
    known_fields: frozenset[str]


def body_cost(request: web.Request) -> int:
    """Returns the size of a body that has been read, in the units of `off_loop_if_long`."""
    return request.content.total_bytes // _BYTES_PER_TOKEN


def data_cost(data: bytes) -> int:
    """Works like `body_cost`, for the bytes of a body."""
    return len(data) // _BYTES_PER_TOKEN


async def read_body(request: web.Request, fields: Collection[str], rules: FieldRules) -> JsonObject:
    """Returns those of the route's `fields` that are in the body and are not null."""
    body = await parse_body(await request.read(), request.path, fields, rules)
    if "priority" in fields and _PRIORITY_HEADER in request.headers:
        body["priority"] = parsed_json(_PRIORITY_HEADER, request.headers[_PRIORITY_HEADER])
    return _given_fields(body, fields)


async def parse_body(data: bytes, path: str, fields: Collection[str], rules: FieldRules) -> JsonObject:
    """Works like `read_body`, for the bytes of a body that is meant for the route `path`."""
    body = await off_loop_if_long(data_cost(data), _parse, data)
    unknown = await off_loop_if_long(_NAME_CHECK_COST * len(body), _check_names, body, fields, rules)
    for name in unknown:  # As in vLLM, these are not errors, because clients send what other servers understand.
        warn_once(f"requests have a field that {path} does not know, and it is ignored", name)
    return _given_fields(body, fields)


def _given_fields(body: JsonObject, fields: Collection[str]) -> JsonObject:
    return {name: body[name] for name in fields if body.get(name) is not None}


def read_flag(body: JsonObject, name: str) -> bool:
    """Returns a boolean field, which is false if it is absent."""
    return boolean(name, body.get(name, False))


def refuse_streaming(body: JsonObject) -> None:
    if read_flag(body, "stream"):
        raise invalid("stream", "must be false in a batch, where each reply is one line")


def json_response(content: JsonObject) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), content_type="application/json")


def json_line(content: object) -> bytes:
    """Returns JSON that is one line for any reader. It has no newline at its end."""
    data = msgspec.json.encode(content)
    if not data.isascii():
        for character in _UNICODE_LINE_BREAKS:
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data


def _parse(data: bytes) -> JsonObject:
    try:
        body = msgspec.json.decode(data.decode("utf-8-sig"))
    except RecursionError:
        raise _too_deep_error() from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise InvalidRequestError("the body must be a JSON object")
    _check_depth(body)
    return body


def _check_depth(body: JsonObject) -> None:
    """Walks the objects and lists one level at a time, and refuses a body with too many levels."""
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        next_level = []
        for container in level:
            values = container.values() if isinstance(container, dict) else container
            for value in values:
                if isinstance(value, (dict, list)):
                    next_level.append(value)
        if not next_level:
            return
        level = next_level
    raise _too_deep_error()


def _too_deep_error() -> InvalidRequestError:
    return InvalidRequestError(f"the body is nested more than {MAX_DEPTH} levels deep")


def _check_names(body: JsonObject, fields: Collection[str], rules: FieldRules) -> list[str]:
    """Refuses unsupported and misspelt fields, and returns the other unknown names."""
    rules.refuse_unsupported(body, fields)
    known = rules.known_fields.union(fields)
    unknown = [name for name in body if name not in known]
    unknown = unknown[:_MAX_UNKNOWN_FIELDS]
    for name in unknown:
        if body[name] is None:
            continue
        short_name = name[:_MAX_NAME_LENGTH]
        if intended := _intended_field(short_name, frozenset(fields)):
            raise invalid(short_name, f"is not a field of this API; did you mean {intended}?")
    return unknown


@lru_cache(maxsize=1024)
def _intended_field(name: str, fields: frozenset[str]) -> str | None:
    """Returns the field that differs from `name` only by a typo, or in case and separators."""
    fields_by_letters = {_letters(field): field for field in sorted(fields)}
    letters = _letters(name)
    similar = difflib.get_close_matches(letters, fields_by_letters, n=1, cutoff=0.88)
    if similar:
        return fields_by_letters[similar[0]]
    for field_letters, field in fields_by_letters.items():
        if sorted(field_letters) == sorted(letters):  # The letters are the same, in another order.
            return field
    return None


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()


def warn_once(message: str, name: str) -> None:
    """Logs a name that a client has sent, the first time that it is seen."""
    name = name[:_MAX_NAME_LENGTH]
    if name in _logged_names or len(_logged_names) >= _MAX_UNKNOWN_FIELDS:
        return
    _logged_names.add(name)
    log.warning("%s: %r", message, name)
