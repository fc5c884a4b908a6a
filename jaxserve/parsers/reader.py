"""Reads text that is still arriving, so that a streaming parser can be written like an ordinary one."""

import re
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
# A generator that yields whenever it needs more text, and returns a T in the end. Call it with `yield from`.
Parsing = Generator[None, None, T]

# What JSON may have outside its strings, apart from braces and quotes.
_JSON_UNQUOTED = frozenset(" \t\r\n[]:,+-.0123456789Eaeflnrstu")


class TextReader:
    """A cursor in a growing text. No result depends on how the text was split into chunks."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False  # No more text will come.

    def at_end(self) -> Parsing[bool]:
        """Waits for the next character, and returns True if there will be none."""
        while self.position == len(self.text) and not self.ended:
            yield
        return self.position == len(self.text)

    def accept(self, literal: str) -> Parsing[bool]:
        """Moves past `literal` if it comes next, and returns whether it did."""
        while not self.ended and len(self.text) - self.position < len(literal):
            if not literal.startswith(self.text[self.position :]):
                return False
            yield
        if not self.text.startswith(literal, self.position):
            return False
        self.position += len(literal)
        return True

    def take_while(self, pattern: str) -> Parsing[str]:
        """Reads characters for as long as each matches this regex."""
        start = self.position
        while not (yield from self.at_end()):
            if not re.match(pattern, self.text[self.position]):
                break
            self.position += 1
        return self.text[start : self.position]

    def skip_space(self) -> Parsing[str]:
        return self.take_while(r"[ \t\r\n]")

    def seek(self, literal: str) -> Parsing[bool]:
        """Moves to the start of the next `literal`, or else to the end, and returns whether it found one.

        While it waits, the cursor stays before any text that may still become the literal.
        """
        while True:
            start = self.text.find(literal, self.position)
            if start >= 0:
                self.position = start
                return True
            if self.ended:
                self.position = len(self.text)
                return False
            self.position = max(self.position, len(self.text) - len(literal))
            while not literal.startswith(self.text[self.position :]):
                self.position += 1
            yield

    def take_json_object(self) -> Parsing[str | None]:
        """Reads from an opening brace to its closing brace.

        Returns None at the first character that no JSON object could have there. It does not validate the rest.
        """
        start = self.position
        depth = 0
        in_string = False
        after_backslash = False
        while self.position < len(self.text) or not (yield from self.at_end()):
            character = self.text[self.position]
            self.position += 1
            if after_backslash:
                after_backslash = False
            elif in_string:
                after_backslash = character == "\\"
                in_string = character != '"'
            elif character == "{":
                depth += 1
            elif depth == 0:
                return None
            elif character == "}":
                depth -= 1
                if depth == 0:
                    return self.text[start : self.position]
            elif character == '"':
                in_string = True
            elif character not in _JSON_UNQUOTED:
                return None
        return None
