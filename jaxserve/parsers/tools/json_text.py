"""Copies JSON from a reply as it arrives, and mends the slips whose meaning is clear.

Those are a raw control character or a faulty escape in a string, single quotes, Python's names for constants, and a
comma before a closing bracket. All else stays as the model wrote it, and JSON that is cut off is never completed.
"""

import json
import re

from jaxserve.parsers.reader import Emit, Parsing, TextReader

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}

_QUOTES = ('"', "'")
_PLAIN_TEXT = re.compile(r"""[^"'\\\x00-\x1f]*""")
_HEX_DIGITS = re.compile("[0-9a-fA-F]*")
_HIGH_SURROGATE = re.compile(r"\\u[dD][89abAB]..")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SCALAR = re.compile(r"[\w.+-]*")
_LETTERS = re.compile("[a-zA-Z]*")
_PUNCTUATION_AND_DIGITS = re.compile(r"""[^"'{}\[\]<,a-zA-Z]*""")


def escaped(text: str) -> str:
    """Returns a text as it stands within a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def copy_value(reader: TextReader, emit: Emit) -> Parsing[bool]:
    """Copies one value, and returns whether it was complete. A tag outside any string ends an unbalanced one."""
    first = yield from reader.peek()
    if first in _QUOTES:
        return (yield from copy_string(reader, emit))
    if first not in ("{", "["):
        scalar = yield from reader.take_while(_SCALAR)
        emit(PYTHON_CONSTANTS.get(scalar, scalar))
        return bool(scalar)

    depth = 0
    while (character := (yield from reader.peek())) not in ("", "<"):
        if character in _QUOTES:
            yield from copy_string(reader, emit)
        elif character in "{[":
            emit((yield from reader.take_character()))
            depth += 1
        elif character in "}]":
            emit((yield from reader.take_character()))
            depth -= 1
            if depth == 0:
                return True
        elif word := (yield from reader.take_while(_LETTERS)):
            emit(PYTHON_CONSTANTS.get(word, word))
        elif (yield from reader.accept(",")):
            space = yield from reader.skip_space()
            is_last = (yield from reader.peek()) in ("}", "]")
            emit(space if is_last else f",{space}")
        else:
            yield from reader.copy_while(_PUNCTUATION_AND_DIGITS, emit)
    return False


def copy_string(reader: TextReader, emit: Emit) -> Parsing[bool]:
    """Copies a string from its opening quote, and returns whether it was closed."""
    quote = yield from reader.take_character()
    emit('"')
    while True:
        yield from reader.copy_while(_PLAIN_TEXT, emit)
        character = yield from reader.take_character()
        if not character:
            return False
        if character == quote:
            emit('"')
            return True
        if character == "\\":
            emit((yield from _read_escape(reader)))
        else:
            emit(escaped(character))


def read_string(reader: TextReader) -> Parsing[str | None]:
    """Reads a string, and returns its value. Returns None if none starts here, or it is not closed."""
    pieces: list[str] = []
    if (yield from reader.peek()) not in _QUOTES or not (yield from copy_string(reader, pieces.append)):
        return None
    return str(json.loads("".join(pieces)))


def _read_unicode_escape(reader: TextReader) -> Parsing[str]:
    """Reads from after `\\u`. A surrogate pair is returned whole, and half of one, which is not text, as U+FFFD."""
    text = "\\u" + (yield from reader.take_while(_HEX_DIGITS))
    if len(text) < len("\\u0000"):
        return "\\" + text
    if _HIGH_SURROGATE.fullmatch(text) and (yield from reader.accept("\\u")):
        digits = yield from reader.take_while(_HEX_DIGITS)
        text += f"\\u{digits}" if len(digits) >= 4 else f"\\\\u{digits}"
    value = json.loads(f'"{text}"')
    mended = _SURROGATE.sub("\ufffd", value)
    return text if mended == value else escaped(mended)


def _read_escape(reader: TextReader) -> Parsing[str]:
    """Reads what follows a backslash, and returns the escape as JSON."""
    character = yield from reader.take_character()
    if character == "u":
        return (yield from _read_unicode_escape(reader))
    if character in ("", "'"):
        return character
    if character in '"\\/bfnrt':
        return f"\\{character}"
    return escaped(f"\\{character}")
