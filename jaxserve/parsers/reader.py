"""Reads text that is still arriving. Each method is a generator, which yields while it cannot tell yet."""

import re
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

_UNQUOTED = frozenset(" \t\r\n[]:,+-.0123456789Eaeflnrstu")  # All else that JSON has outside its strings.


class Reader:
    """No result depends on how the text was cut into pieces."""

    def __init__(self) -> None:
        self.text, self.at, self.ended = "", 0, False

    def at_end(self) -> Reading[bool]:
        while self.at == len(self.text) and not self.ended:
            yield
        return self.at == len(self.text)

    def accept(self, words: str) -> Reading[bool]:
        """Goes past them if they come next."""
        while len(self.text) - self.at < len(words) and words.startswith(self.text[self.at :]) and not self.ended:
            yield
        found = self.text.startswith(words, self.at)
        self.at += found * len(words)
        return found

    def take(self, characters: str) -> Reading[str]:
        """As many as there are of a class, which is given as a regex."""
        start = self.at
        while not (yield from self.at_end()) and re.match(characters, self.text[self.at]):
            self.at += 1
        return self.text[start : self.at]

    def skip_space(self) -> Reading[str]:
        return self.take(r"[ \t\r\n]")

    def seek(self, words: str) -> Reading[bool]:
        """Goes to where they start. While it waits, it stands before anything that may become them."""
        while (found := self.text.find(words, self.at)) < 0 and not self.ended:
            self.at = max(self.at, len(self.text) - len(words))
            while not words.startswith(self.text[self.at :]):
                self.at += 1
            yield
        self.at = len(self.text) if found < 0 else found
        return found >= 0

    def braces(self) -> Reading[str | None]:
        """From a brace to its partner. It gives up at the first character that no JSON object could have there."""
        start, depth, quoted, escaped = self.at, 0, False, False
        while self.at < len(self.text) or not (yield from self.at_end()):
            character = self.text[self.at]
            self.at += 1
            if quoted:
                quoted, escaped = escaped or character != '"', not escaped and character == "\\"
            elif character == "{" or (depth and character == "}"):
                depth += 1 if character == "{" else -1
                if not depth:
                    return self.text[start : self.at]
            elif depth and character == '"':
                quoted = True
            elif not depth or character not in _UNQUOTED:
                break
        return None
