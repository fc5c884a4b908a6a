"""Keeps the spelling of a control token, such as <|im_start|>, from becoming that token in a user's text.

ESCAPE is inserted into the spelling, so that the tokenizer does not find the token there. The tokenizer then removes it
again, before it splits the text into ordinary tokens. It is made of random digits, which no chat template changes.
"""

import json
import re
import secrets
from collections.abc import Collection
from typing import Any

ESCAPE = str(10**15 + secrets.randbelow(9 * 10**15))

_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_NEVER_MATCHES = "(?!)"


def is_control_token(spelling: str, *, special: bool, template_text: str) -> bool:
    """Says whether an added token must be escaped.

    Special tokens must. So must others that the chat template writes, unless they are only words or whitespace.
    """
    if len(spelling) <= 1:
        return False
    is_markup = re.search(r"[^\w\s▁]", spelling) is not None
    return special or (is_markup and spelling in template_text)


class Escaper:
    """Inserts ESCAPE after the first character of each control token in a text."""

    def __init__(
        self, control_tokens: Collection[str], other_tokens: Collection[str] = (), template_text: str = ""
    ) -> None:
        """`other_tokens` are the added tokens that a user's text may contain."""
        rests_by_first: dict[str, list[str]] = {}
        for spelling in control_tokens:
            rests_by_first.setdefault(spelling[0], []).append(spelling[1:])

        # Each pattern consumes only the first character, so that spellings which overlap are all found.
        patterns = [f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in rests_by_first.items()]
        if "replace" in template_text:
            # The template could make a spelling by deleting from a text, so anything that could start one is escaped.
            for first in rests_by_first:
                pattern = re.escape(first)
                allowed_rests = [token[1:] for token in other_tokens if token.startswith(first)]
                if allowed_rests:
                    pattern += f"(?!{_any_of(allowed_rests)})"
                patterns.append(pattern)
        self._pattern = re.compile("|".join(patterns) or _NEVER_MATCHES)

    def escape(self, text: str) -> str:
        return self._pattern.sub(rf"\g<0>{ESCAPE}", text)

    def escape_json(self, value: Any) -> str:
        """Returns the value as JSON, with its strings escaped."""
        text = json.dumps(value, ensure_ascii=False)
        return _JSON_STRING.sub(lambda match: self.escape(match[0]), text)


def _any_of(texts: list[str]) -> str:
    return "|".join(map(re.escape, texts))
