"""Parses a tool call that is written as one JSON object, with a name and arguments, as most formats do."""

from typing import Any

import msgspec

from jaxserve.parsers.reader import Parsing, TextReader
from jaxserve.parsers.tools.call_format import ParsedCall


class _CallObject(msgspec.Struct):
    """A call's JSON. Models put the arguments under either key, and `Raw` keeps them as they were written."""

    name: Any = None
    arguments: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    parameters: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


def parse_json_call(reader: TextReader, *, require_arguments: bool = False) -> Parsing[ParsedCall | None]:
    """Reads one call and the whitespace around it. Returns None if the text is not a call."""
    yield from reader.skip_space()
    text = yield from reader.take_json_object()
    call = _decode(text) if text else None
    if call is None or not isinstance(call.name, str):
        return None

    raw_arguments = call.arguments or call.parameters
    if not raw_arguments and require_arguments:
        return None
    arguments = bytes(raw_arguments).decode() if raw_arguments else "{}"
    if not arguments.startswith("{"):
        return None
    yield from reader.skip_space()
    return ParsedCall(call.name, arguments)


def is_json_object(text: str) -> bool:
    return _decode(text) is not None


def _decode(text: str) -> _CallObject | None:
    try:
        return msgspec.json.decode(text, type=_CallObject)
    except (ValueError, RecursionError):
        return None
