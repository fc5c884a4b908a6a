"""Parses a tool call that is written as one JSON object, with a name and arguments, as most formats do."""

from jaxserve.parsers.reader import Parsing, TextReader
from jaxserve.parsers.tools.call_format import CallWriter
from jaxserve.parsers.tools.json_text import copy_value, read_string

_ARGUMENT_KEYS = ("arguments", "parameters")  # Models put the arguments under either.
_CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)


def parse_json_call(reader: TextReader, calls: CallWriter, *, unmarked: bool = False) -> Parsing[bool]:
    """Reads one object, and returns whether it was a call. The caller ends the call, after any closing tag.

    If nothing marks the object as a call, it must have arguments, and no key that a call lacks.
    """
    yield from reader.skip_space()
    if not (yield from reader.accept("{")):
        return False
    name = None
    held_arguments = None  # Those that came before the name, or not as an object.
    started = False
    while (key := (yield from _read_key(reader))) is not None:
        if unmarked and not started and key not in _CALL_KEYS:
            return False
        if key == "name" and name is None:
            name = yield from read_string(reader)
            if name is None:
                return False
        elif key not in _ARGUMENT_KEYS or started:
            yield from copy_value(reader, lambda _: None)
        elif name is not None and (yield from reader.peek()) == "{":
            if not calls.start(name):
                return False
            started = True
            if not (yield from copy_value(reader, calls.add_arguments)):
                return True
        else:
            held_arguments = yield from _read_held_arguments(reader)
            if held_arguments is None:
                return False
        yield from reader.skip_space()
        yield from reader.accept(",")

    is_closed = yield from reader.accept("}")
    if started:
        return True
    if not is_closed or name is None or (unmarked and held_arguments is None) or not calls.start(name):
        return False
    calls.add_arguments(held_arguments or "{}")
    return True


def parse_json_list(reader: TextReader, calls: CallWriter) -> Parsing[None]:
    """Reads a list of calls, from after its opening bracket."""
    while (yield from parse_json_call(reader, calls)):
        yield from reader.skip_space()
        if (yield from reader.at_end()):
            return
        has_more = yield from reader.accept(",")
        if not has_more:
            yield from reader.accept("]")
        calls.end()
        if not has_more:
            return


def _read_key(reader: TextReader) -> Parsing[str | None]:
    """Reads a key and its colon, up to the value."""
    yield from reader.skip_space()
    key = yield from read_string(reader)
    yield from reader.skip_space()
    if key is None or not (yield from reader.accept(":")):
        return None
    yield from reader.skip_space()
    return key


def _read_held_arguments(reader: TextReader) -> Parsing[str | None]:
    """Reads arguments that are an object, a string that holds one, or empty. Returns None for anything else."""
    source = reader
    if (yield from reader.peek()) == '"':
        source = TextReader()
        source.push(((yield from read_string(reader)) or "").strip() or "{}")
        source.end(cut_off=False)
    pieces: list[str] = []
    yield from copy_value(source, pieces.append)
    text = "".join(pieces)
    if text in ("null", "[]"):
        return "{}"
    return text if text.startswith("{") else None
