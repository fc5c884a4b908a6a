"""Turns arguments that are written as tagged values into JSON, as they arrive, and writes JSON arguments as such.

Strings have no quotes there, so the tool's schema says whether `42` is a number or a string.
"""

import json
import re
from collections.abc import Callable

import msgspec

from jaxserve.grammars.notations.json_types import ArgumentTypes, Types
from jaxserve.parsers.reader import Emit, Markers, Parsing, TextReader
from jaxserve.parsers.tools.json_text import PYTHON_CONSTANTS, copy_value, escaped
from jaxserve_client.tools import parsed_arguments

_SCALAR_CHARACTERS = re.compile(r"[\w.+-]*")
_FIRST_CHARACTERS = {"integer": "-0123456789", "number": "-0123456789", "boolean": "tfTF", "null": "nN"}
_BRACKETS = {"{": "object", "[": "array"}


class TaggedArguments:
    """Writes the JSON object of one call."""

    def __init__(self, reader: TextReader, types: ArgumentTypes, emit: Emit) -> None:
        self._reader = reader
        self._types = types
        self._emit = emit
        self._is_empty = True
        self.missing_keys = types.names  # The schema lists these, and the call has not had them yet.

    def copy_argument(self, key: str, markers: Markers, ends_here: Callable[[], Parsing[bool]]) -> Parsing[bool]:
        """Reads a value up to its ending, as `TextReader.seek_ending` finds that, and returns whether it had one."""
        reader = self._reader
        self.missing_keys.discard(key)
        self._emit(f'{"{" if self._is_empty else ", "}"{escaped(key)}": ')
        self._is_empty = False

        types = self._types.of_argument(key)
        if "string" not in types and (yield from reader.looking_at(self._starts_with_bracket())):
            yield from reader.skip_space()
            yield from copy_value(reader, self._emit)
            # Anything more makes the JSON invalid, which is better than a value with a part missing.
            return (yield from reader.seek_ending(markers, ends_here, self._emit_unless_space))
        value = _RawValue(types, self._emit)
        has_ending = yield from reader.seek_ending(markers, ends_here, value.add)
        if has_ending:
            value.close()
        return has_ending

    def close(self) -> None:
        self._emit("{}" if self._is_empty else "}")

    def _starts_with_bracket(self) -> Parsing[bool]:
        yield from self._reader.skip_space()
        return (yield from self._reader.peek()) in _BRACKETS

    def _emit_unless_space(self, text: str) -> None:
        self._emit("".join(text.split()))


class _RawValue:
    """One value, which is held back only for as long as it could be something other than a string."""

    def __init__(self, types: Types, emit: Emit) -> None:
        self._types = types
        self._emit = emit
        self._held: list[str] = []
        self._is_string = False

    def add(self, text: str) -> None:
        if self._is_string:
            self._emit(escaped(text))
            return
        self._held.append(text)
        if not self._may_be_other_type():
            self._start_string()

    def close(self) -> None:
        if not self._is_string:
            if as_json := self._as_other_type("".join(self._held)):
                self._emit(as_json)
                return
            self._start_string()
        self._emit('"')

    def _start_string(self) -> None:
        self._is_string = True
        self._emit('"' + escaped("".join(self._held)))

    def _may_be_other_type(self) -> bool:
        first = self._held[0][0]
        if "string" not in self._types or _BRACKETS.get(first) in self._types:
            return True
        starts_like_scalar = any(first in _FIRST_CHARACTERS.get(name, "") for name in self._types)
        return starts_like_scalar and _SCALAR_CHARACTERS.fullmatch(self._held[-1]) is not None

    def _as_other_type(self, text: str) -> str | None:
        """Returns the JSON of a value that is not a string, if this text is one."""
        allows_string = "string" in self._types
        stripped = text.strip()
        if allows_string and stripped != text and stripped[:1] not in _BRACKETS:
            return None
        as_json = PYTHON_CONSTANTS.get(stripped, stripped)
        try:
            msgspec.json.decode(as_json, type=msgspec.Raw)  # This checks the syntax, and converts no number.
        except (msgspec.DecodeError, RecursionError):
            return None
        return as_json if _type_of_json(as_json) in self._types or not allows_string else None


def _type_of_json(text: str) -> str:
    if text.lstrip("-").isdigit():
        return "integer"
    return (_BRACKETS | {"t": "boolean", "f": "boolean", "n": "null"}).get(text[0], "number")


def tagged_pairs(arguments: str) -> list[tuple[str, str]]:
    """Returns the keys and the raw values of JSON arguments. Other arguments become one value."""
    parsed = parsed_arguments(arguments)
    if parsed is None:
        return [("arguments", arguments)]
    pairs = []
    for key, value in parsed.items():
        pairs.append((key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)))
    return pairs
