"""Defines the messages between the front end and the process that checks grammars."""

from typing import Literal

import msgspec

CPU_SECONDS = 5  # The limit for compiling one grammar.


class GrammarPart(msgspec.Struct, frozen=True):
    """A schema, regex, list of choices or grammar that a user wrote. It mirrors the SDK's `OutputConstraint`."""

    kind: str  # "json", "regex", "choice" or "grammar".
    text: str
    field: str  # The request field that it came from, for error messages.
    whitespace: str | None = None  # A regex for what may stand between JSON's tokens.
    # Which objects may have only their listed properties: none, the top level of a tool's arguments, or all.
    closed: Literal["", "arguments", "throughout"] = ""


class GrammarSpec(msgspec.Struct, frozen=True):
    """A grammar to compile: the user's parts, and the server's Lark rules that combine them."""

    parts: tuple[GrammarPart, ...]
    rules: str = ""  # They refer to the parts as part_0, part_1 and so on. With no rules, the one part is the grammar.


class GrammarRejection(msgspec.Struct, tag=True):
    """Why a grammar cannot be used, and which request field is at fault."""

    field: str
    problem: str


Verdict = str | GrammarRejection  # The checker's answer. A string is the whole grammar, in Lark.
