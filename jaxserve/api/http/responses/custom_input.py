"""Takes a custom tool's input out of the JSON arguments in which the model writes it, as those arrive."""

import json
import re

from jaxserve.parsers.reader import Parsing, TextReader
from jaxserve.parsers.tools.json_text import copy_string, read_string

_HALF_A_PAIR = re.compile(r"\\u[dD][89abAB][0-9a-fA-F]{2}")  # The first of two escapes that spell one character.


class CustomInput:
    """The input of one call. It is the value of the first argument, or if that is no string, the whole JSON."""

    def __init__(self) -> None:
        self._reader = TextReader()
        self._pieces: list[str] = []
        self._num_taken = 0
        self._held_escape = ""
        self._parsing = self._parse()

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def push(self, arguments: str, *, last: bool = False) -> str:
        """Adds more of the arguments, and returns what they add to the input."""
        self._reader.push(arguments)
        if last:
            self._reader.end(cut_off=False)
        next(self._parsing, None)
        new_pieces = self._pieces[self._num_taken :]
        self._num_taken = len(self._pieces)
        return "".join(new_pieces)

    def _parse(self) -> Parsing[None]:
        reader = self._reader
        reader.mark()
        yield from reader.accept("{")
        yield from reader.skip_space()
        yield from read_string(reader)
        yield from reader.skip_space()
        yield from reader.accept(":")
        yield from reader.skip_space()
        if (yield from reader.peek()) == '"':
            yield from copy_string(reader, self._add_json)
            yield from reader.copy_rest(lambda _: None)
        else:
            reader.rewind()
            yield from reader.copy_rest(self._pieces.append)

    def _add_json(self, text: str) -> None:
        """Takes a quote, plain text or a whole escape."""
        if _HALF_A_PAIR.fullmatch(text):
            self._held_escape = text
        elif text != '"':
            value = json.loads(f'"{self._held_escape}{text}"')
            self._held_escape = ""
            self._pieces.append(value.encode(errors="replace").decode())
