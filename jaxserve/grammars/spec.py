"""Defines the messages between the front end and the process that checks grammars."""

from typing import Literal

import msgspec

CPU_SECONDS = 5  # The limit for compiling one grammar.


class Delimiter(msgspec.Struct, frozen=True):
    """The text that ends a raw string."""

    text: str
    token: int | None = None  # Its id, if it is a special token.


class TagNotation(msgspec.Struct, frozen=True, tag=True):
    """Arguments as a series of tagged values. A string is raw text, and any other value is JSON."""

    before_key: str  # These three are Lark.
    before_value: str
    after_value: str
    delimiter: Delimiter  # It stands between a value and `after_value`.
    ambiguous: str  # A regex for other text that the parser would take for the end of a value.


class QuoteNotation(msgspec.Struct, frozen=True, tag=True):
    """Arguments as JSON with bare keys, and with raw strings between two delimiters."""

    delimiter: Delimiter


Notation = TagNotation | QuoteNotation


class GrammarPart(msgspec.Struct, frozen=True):
    """A schema, regex, list of choices or grammar that a user wrote. It mirrors the SDK's `OutputConstraint`."""

    kind: str  # "json", "regex", "choice" or "grammar".
    text: str
    field: str  # The request field that it came from, for error messages.
    whitespace: str | None = None  # A regex for what may stand between JSON's tokens.
    # Which objects may have only their listed properties: none, the top level of a tool's arguments, or all.
    closed: Literal["", "arguments", "throughout"] = ""
    strict: bool = False  # The user has asked that every keyword of the schema be enforced.
    notation: Notation | None = None  # How a tool's arguments are written, if not as JSON.


class GrammarSpec(msgspec.Struct, frozen=True):
    """A grammar to compile: the user's parts, and the server's Lark rules that combine them."""

    parts: tuple[GrammarPart, ...]
    rules: str = ""  # They refer to the parts as part_0, part_1 and so on. With no rules, the one part is the grammar.


class GrammarRejection(msgspec.Struct, tag=True):
    """Why a grammar cannot be used, and which request field is at fault."""

    field: str
    problem: str


Verdict = str | GrammarRejection  # The checker's answer. A string is the whole grammar, in Lark.
