"""Writes the Lark terminal for a string that stands in a reply as it is, with no quotes and no escapes."""

import json
import re

from llguidance import regex_to_lark

from jaxserve.grammars.notations.typed_schemas import Keywords

ANY_TEXT = "/(?s:.*)/"

_REGEX_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)  # An escape, a class or one character.


def string_terminal(keywords: Keywords) -> str:
    """Returns a terminal for the strings that these keywords allow."""
    terms = []
    if "enum" in keywords:
        terms.append(" | ".join(json.dumps(value) for value in keywords["enum"] if isinstance(value, str)))
    if "minLength" in keywords or "maxLength" in keywords:
        longest = int(keywords["maxLength"]) if "maxLength" in keywords else ""
        terms.append(f"/(?s:.{{{int(keywords.get('minLength', 0))},{longest}}})/")
    for pattern in keywords.get("patterns", ()):
        terms.append(" | ".join(map(_search_terminal, _top_level_branches(pattern))))
    return " & ".join(f"({term})" for term in terms) or ANY_TEXT


def without(terminal: str, pattern: str) -> str:
    """Returns a terminal for those texts of `terminal` in which this regex finds nothing."""
    return f"({terminal}) & ~({ANY_TEXT} {regex(pattern)} {ANY_TEXT})"


def regex(pattern: str) -> str:
    """Returns a regex as a terminal. As in a JSON schema, its digits and word characters are ASCII's."""
    return f"/{regex_to_lark(pattern, 'dw')}/"


def _top_level_branches(pattern: str) -> list[list[str]]:
    """Splits a regex at each `|` outside parentheses, and returns the tokens of each branch."""
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _REGEX_TOKEN.findall(pattern):
        if token == "|" and depth == 0:
            branches.append([])
            continue
        if token == "(":
            depth += 1
        elif token == ")":
            depth -= 1
        branches[-1].append(token)
    return branches


def _search_terminal(tokens: list[str]) -> str:
    """A schema's pattern may match anywhere in a string, unless it is anchored. A terminal matches all of it."""
    before = after = ANY_TEXT
    if tokens[:1] == ["^"]:
        before = ""
        tokens = tokens[1:]
    if tokens[-1:] == ["$"]:
        after = ""
        tokens = tokens[:-1]
    return f"{before} {regex('(?:' + ''.join(tokens) + ')')} {after}"
