"""Keeps the spelling of a control token, such as <|im_start|>, from becoming that token in a user's text.

ESCAPE goes into the middle of the spelling, so that the tokenizer does not find the token there. The tokenizer then
takes it out again, before it cuts the text into ordinary pieces. It is made of digits, which no template changes.
"""

import json
import re
import secrets
from collections.abc import Collection
from typing import Any

ESCAPE = str(10**15 + secrets.randbelow(9 * 10**15))

_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')


def is_control_token(spelling: str, *, special: bool, template_text: str) -> bool:
    """An added token that is not special counts if the template writes it, unless it is only a word or whitespace."""
    is_markup = re.search(r"[^\w\s▁]", spelling) is not None
    return len(spelling) > 1 and (special or (is_markup and spelling in template_text))


class Escaper:
    def __init__(
        self, control_tokens: Collection[str], other_tokens: Collection[str] = (), template_text: str = ""
    ) -> None:
        endings: dict[str, list[str]] = {}
        for spelling in control_tokens:
            endings.setdefault(spelling[0], []).append(re.escape(spelling[1:]))
        # Only the first character is consumed, so that spellings which overlap are all found.
        starts = [f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in endings.items()]
        if "replace" in template_text:
            # The template could make a spelling by deleting from a text, so anything that could start one is escaped.
            for first in endings:
                others = [re.escape(token[1:]) for token in other_tokens if token.startswith(first)]
                starts.append(f"{re.escape(first)}(?!{'|'.join(others)})" if others else re.escape(first))
        self._starts = re.compile("|".join(starts) or "(?!)")

    def escape(self, text: str) -> str:
        return self._starts.sub(rf"\g<0>{ESCAPE}", text)

    def escape_json(self, value: Any) -> str:
        """Returns the value as JSON, with its strings escaped."""
        return _JSON_STRING.sub(lambda found: self.escape(found[0]), json.dumps(value, ensure_ascii=False))
