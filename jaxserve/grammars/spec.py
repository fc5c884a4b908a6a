"""What the front end asks of the process that checks grammars, and what it answers."""

from typing import Literal

import msgspec

CPU_SECONDS = 5  # For one outline.


class Part(msgspec.Struct, frozen=True):
    """A piece of a grammar that a user wrote. See `Structure`."""

    kind: str
    text: str
    field: str
    whitespace: str | None = None
    closed: Literal["", "arguments", "throughout"] = ""


class GrammarSpec(msgspec.Struct, frozen=True):
    """Lark rules of our own, which name the parts as part_0 and so on. With none, the one part is the grammar."""

    parts: tuple[Part, ...]
    rules: str = ""


class Fault(msgspec.Struct, tag=True):
    field: str
    complaint: str


Verdict = str | Fault  # The whole grammar, in Lark.
