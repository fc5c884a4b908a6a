"""Describes and parses the tool calls of Gemma 4: `call:NAME{key:value}`, with strings between two `<|"|>`."""

import json
import re
from functools import partial
from typing import Any

from jaxserve.grammars.spec import QuoteNotation
from jaxserve.parsers.reader import Emit, Markers, Parsing, TextReader
from jaxserve.parsers.tools.call_format import NAME_RUN, CallFormat, CallWriter, FormatFamily
from jaxserve.parsers.tools.json_text import PYTHON_CONSTANTS, copy_string, escaped
from jaxserve_client.tools import parsed_arguments

_QUOTE = '<|"|>'
_QUOTES = Markers(_QUOTE)
_BARE_KEY = re.compile(r"[^:,{}\[\]<]*")
_BARE_VALUE = re.compile(r"[^,{}\[\]<]*")
_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")


def _parse(reader: TextReader, calls: CallWriter) -> Parsing[None]:
    yield from reader.accept("<|tool_call>")
    yield from reader.skip_space()
    if not (yield from reader.accept("call:")):
        return
    name = yield from reader.take_while(NAME_RUN)
    if (yield from reader.peek()) != "{" or not calls.start(name):
        return
    is_complete = yield from _copy_object(reader, calls.add_arguments)
    yield from reader.skip_space()
    if (yield from reader.accept("<tool_call|>")) or is_complete:
        calls.end()


def _copy_object(reader: TextReader, emit: Emit) -> Parsing[bool]:
    """Copies an object as JSON, and returns whether it was complete. Any key or value may be JSON already."""
    brackets = []
    expects_key = False
    while True:
        yield from reader.skip_space()
        character = yield from reader.peek()
        if character in ("{", "["):
            emit((yield from reader.take_character()))
            brackets.append(character)
            expects_key = character == "{"
        elif character in ("}", "]"):
            emit((yield from reader.take_character()))
            brackets.pop()
            if not brackets:
                return True
        elif (yield from reader.accept(",")):
            yield from reader.skip_space()
            if (yield from reader.peek()) not in ("}", "]"):
                emit(", ")
            expects_key = brackets[-1] == "{"
        elif expects_key and (yield from reader.accept(":")):
            emit(": ")
            expects_key = False
        elif not (yield from _copy_scalar(reader, emit, is_key=expects_key)):
            return False


def _copy_scalar(reader: TextReader, emit: Emit, *, is_key: bool) -> Parsing[bool]:
    if (yield from reader.peek()) == '"':
        return (yield from copy_string(reader, emit))
    if (yield from reader.accept(_QUOTE)):
        emit('"')
        if not (
            yield from reader.seek_ending(_QUOTES, partial(_ends_string, reader), lambda text: emit(escaped(text)))
        ):
            return False
        emit('"')
        return (yield from reader.accept(_QUOTE))

    text = (yield from reader.take_while(_BARE_KEY if is_key else _BARE_VALUE)).strip()
    if not text or (yield from reader.at_end()):
        return False
    constant = PYTHON_CONSTANTS.get(text, text)
    emit(constant if not is_key and _JSON_SCALAR.fullmatch(constant) else f'"{escaped(text)}"')
    return True


def _ends_string(reader: TextReader) -> Parsing[bool]:
    yield from reader.accept(_QUOTE)
    yield from reader.skip_space()
    return (yield from reader.peek()) in ("", ",", ":", "}", "]")


def _write_arguments(arguments: str) -> str:
    parsed = parsed_arguments(arguments)
    return _write_value({"arguments": arguments} if parsed is None else parsed)


def _write_value(value: Any) -> str:
    if isinstance(value, str):
        return _QUOTE + value + _QUOTE
    if isinstance(value, list):
        return "[" + ",".join(map(_write_value, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_write_value(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


GEMMA4 = CallFormat(
    family="gemma4",
    template_pattern=r"<\|tool_call>call:",
    parse=_parse,
    marker="<|tool_call>",
    before_name="<|tool_call>call:",
    before_arguments="",
    after_arguments="<tool_call|>",
    separator="",
    marker_tokens=("<|tool_call>", "<tool_call|>", _QUOTE),
    stop_tokens=("<|tool_response>",),
    write_arguments=_write_arguments,
    notation=lambda symbols: QuoteNotation(symbols.delimiter(_QUOTE)),
    extra_turn_end=re.compile(r"<turn\|>\n(?=<\|tool_call>|<\|channel>)"),
)

FAMILY = FormatFamily(formats=(GEMMA4,), default=GEMMA4)
