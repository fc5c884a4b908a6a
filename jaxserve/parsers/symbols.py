"""Writes a format's fixed texts as symbols of a Lark grammar."""

import json
import re
from collections.abc import Iterable, Mapping

from jaxserve.grammars.spec import Delimiter


class Symbols:
    """The symbols for one reply's grammar. A marker that the tokenizer has as a special token comes as that token."""

    def __init__(self, marker_tokens: Iterable[str], special_tokens: Mapping[str, int]) -> None:
        self._ids = {text: special_tokens[text] for text in marker_tokens if text in special_tokens}
        self._splitter = re.compile("(" + ("|".join(map(re.escape, self._ids)) or "(?!)") + ")")
        self.rules = ["ANY: /(?s:.*)/"]  # Those that the symbols refer to.

    def has_token(self, text: str) -> bool:
        """Says whether any part of a text is a special token."""
        return self._splitter.search(text) is not None

    def literal(self, text: str) -> str:
        pieces = filter(None, self._splitter.split(text))
        return " ".join(f"<[{self._ids[piece]}]>" if piece in self._ids else json.dumps(piece) for piece in pieces)

    def delimiter(self, text: str) -> Delimiter:
        return Delimiter(text, self._ids.get(text))

    def first_match(self, terminal: str) -> str:
        """Returns a symbol that ends where this terminal first matches, whatever else the text could still become."""
        name = f"lazy_{len(self.rules)}"
        self.rules.append(f"{name}[lazy]: {terminal}")
        return name

    def text_through(self, marker: str) -> str:
        """Returns a symbol for any text, up to and with the first marker. The parser finds a spelt-out one too."""
        spelt_out = self.first_match(f"ANY {json.dumps(marker)}")
        if marker in self._ids:
            return f"(ANY {self.literal(marker)} | {spelt_out})"
        return spelt_out
