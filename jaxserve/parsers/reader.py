"""Reads text that is still arriving, so that a streaming parser can be written like an ordinary one."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
# A generator that yields whenever it needs more text, and returns a T in the end. Call it with `yield from`.
Parsing = Generator[None, None, T]
Emit = Callable[[str], None]  # It takes text as soon as that has been read.

_SPACE = re.compile(r"[ \t\r\n]*")
_EVERYTHING = re.compile(r".*", re.DOTALL)


class Markers:
    """Literal texts to search for."""

    def __init__(self, *literals: str) -> None:
        whole = "|".join(map(re.escape, literals))
        prefixes = {literal[:length] for literal in literals for length in range(1, len(literal))}
        partial = "|".join(map(re.escape, sorted(prefixes)))
        self.whole = re.compile(f"({whole})")
        self.whole_or_partial = re.compile(rf"({whole})|(?:{partial})\Z")


class TextReader:
    """A cursor in a growing text. No result depends on how the text was split into chunks.

    It keeps only the text that it may need again, so the work for a chunk does not grow with the reply.
    """

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._mark: int | None = None
        self._marked_chunks: list[str] = []  # What was read since the mark, before `_text`.
        self.ended = False  # No more text will come.
        self.cut_off = False  # It ended at a limit, and not by the model's choice.
        self.starved = False  # Since the mark, a read has met the end.

    def push(self, text: str) -> None:
        if self._mark is not None:
            self._marked_chunks.append(self._text[self._mark : self._position])
            self._mark = 0
        self._text = self._text[self._position :] + text
        self._position = 0

    def end(self, *, cut_off: bool) -> None:
        self.ended = True
        self.cut_off = cut_off

    def mark(self) -> None:
        """Starts to record what is read. There is one mark, so this replaces any other."""
        self._mark = self._position
        self._marked_chunks = []
        self.starved = False

    def since_mark(self) -> str:
        """Returns what was read since the mark, and removes the mark."""
        text = "".join(self._marked_chunks) + self._text[self._mark : self._position]
        self._mark = None
        return text

    def rewind(self) -> None:
        """Moves back to the mark, and removes it."""
        assert self._mark is not None
        self._text = "".join(self._marked_chunks) + self._text
        self._position = self._mark
        self._mark = None

    def looking_at(self, parsing: Parsing[bool]) -> Parsing[bool]:
        """Returns the result of `parsing`, and moves back to where it began."""
        self.mark()
        found = yield from parsing
        self.rewind()
        return found

    def peek(self) -> Parsing[str]:
        """Waits for the next character, and returns it. At the end, it returns an empty string."""
        while self._position == len(self._text):
            if self.ended:
                self.starved = True
                return ""
            yield
        return self._text[self._position]

    def at_end(self) -> Parsing[bool]:
        return not (yield from self.peek())

    def take_character(self) -> Parsing[str]:
        character = yield from self.peek()
        self._position += len(character)
        return character

    def accept(self, *literals: str) -> Parsing[bool]:
        """Moves past the first of the literals that comes next, and returns whether one did."""
        for literal in literals:
            while not self._text.startswith(literal, self._position):
                if not literal.startswith(self._text[self._position : self._position + len(literal)]):
                    break
                if self.ended:
                    self.starved = True
                    break
                yield
            else:
                self._position += len(literal)
                return True
        return False

    def copy_while(self, run: re.Pattern[str], emit: Emit) -> Parsing[None]:
        """Reads a run of characters. The pattern is one class of characters, with a star."""
        while True:
            match = run.match(self._text, self._position)
            assert match
            self._position = match.end()
            if match[0]:
                emit(match[0])
            if self._position < len(self._text):
                return
            if self.ended:
                self.starved = True
                return
            yield

    def copy_rest(self, emit: Emit) -> Parsing[None]:
        return self.copy_while(_EVERYTHING, emit)

    def take_while(self, run: re.Pattern[str]) -> Parsing[str]:
        pieces: list[str] = []
        yield from self.copy_while(run, pieces.append)
        return "".join(pieces)

    def skip_space(self) -> Parsing[str]:
        return self.take_while(_SPACE)

    def seek(self, markers: Markers, emit: Emit) -> Parsing[str]:
        """Reads up to the start of the next marker, and returns that marker. At the end, it returns an empty string.

        Text that may still become a marker is not emitted yet.
        """
        while True:
            pattern = markers.whole if self.ended else markers.whole_or_partial
            match = pattern.search(self._text, self._position)
            start = match.start() if match else len(self._text)
            if start > self._position:
                emit(self._text[self._position : start])
                self._position = start
            if match and match[1]:
                return match[1]
            if self.ended:
                return ""
            yield

    def seek_ending(self, markers: Markers, ends_here: Callable[[], Parsing[bool]], emit: Emit) -> Parsing[bool]:
        """Works like `seek`, but passes over each marker at which `ends_here` is false, as one quoted in a value."""
        while (yield from self.seek(markers, emit)):
            if (yield from self.looking_at(ends_here())):
                return True
            emit((yield from self.take_character()))
        return False
