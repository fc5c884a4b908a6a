"""Takes a custom tool's input out of the JSON arguments in which the model writes it, as those arrive."""

import json

from jaxserve.parsers.reader import Parsing, TextReader
from jaxserve.parsers.tools.json_text import copy_string, read_string
from jaxserve_client.tools import parsed_arguments


class CustomInput:
    """The input of one call. It is the argument `input`, or else the only argument, or else the whole JSON."""

    def __init__(self) -> None:
        self._reader = TextReader()
        self._pieces: list[str] = []
        self._num_taken = 0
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
        first_key = yield from read_string(reader)
        yield from reader.skip_space()
        yield from reader.accept(":")
        yield from reader.skip_space()
        if first_key == "input" and (yield from reader.peek()) == '"':
            yield from copy_string(reader, self._add_json)
            yield from reader.copy_rest(lambda _: None)
            return

        yield from reader.copy_rest(lambda _: None)
        text = reader.since_mark()
        arguments = parsed_arguments(text) or {}
        value = next(iter(arguments.values())) if len(arguments) == 1 else arguments.get("input")
        self._pieces.append(value if isinstance(value, str) else text)

    def _add_json(self, text: str) -> None:
        """Takes a quote, plain text or a whole escape."""
        if text != '"':
            self._pieces.append(json.loads(f'"{text}"'))
