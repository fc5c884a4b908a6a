"""Reads and rewrites the regexes in schemas."""

import math
import re
from typing import Any

from jaxserve.grammars.schemas.tree import SchemaTree, add_constraint, mapping_of

ANY_CHARACTER = r"[\s\S]"

_CLASS = r"\[(?:\\.|[^\]\\])*\]"
# The group captures look-around, a word boundary or a backreference. The rest skips what only looks like one.
_UNENFORCEABLE = re.compile(rf"(\(\?<?[=!]|\\[bB1-9k])|\\.|{_CLASS}")
_ESCAPE_OR_CLASS = re.compile(rf"\\.|{_CLASS}")
# One character or class of characters, and its quantifier.
_RUN = re.compile(rf"({_CLASS}|\\[dDsSwW\W_]|[^\\\[\]()|^$*+?{{}}])([*+?]|\{{\d{{1,9}}(?:,\d{{0,9}})?\}}|)")
_QUANTIFIERS = {"": (1, 1), "?": (0, 1), "*": (0, math.inf), "+": (1, math.inf)}

# zod's pattern for an email address starts by forbidding a dot at the start, and two dots in a row.
_NO_STRAY_DOTS = r"^(?!\.)(?!.*\.\.)"
_SINGLE_DOTS = r"^([^.]+\.)*[^.]*$"


def is_unenforceable(pattern: Any) -> bool:
    """Says whether a pattern needs more than a regular language's plain operators, which is all that llguidance has."""
    return isinstance(pattern, str) and any(_UNENFORCEABLE.findall(pattern))


def replace_dot_look_aheads(tree: SchemaTree) -> None:
    """Replaces zod's look-ahead for stray dots with a second pattern."""
    for schema in tree.walk():
        pattern = schema.get("pattern")
        if isinstance(pattern, str) and pattern.startswith(_NO_STRAY_DOTS):
            schema["pattern"] = "^" + pattern.removeprefix(_NO_STRAY_DOTS)
            add_constraint(schema, "pattern", _SINGLE_DOTS)


def mend_negated_classes(tree: SchemaTree) -> None:
    """Takes NUL out of each class such as `[^"]`.

    Where a class has every control character, llguidance allows every escape in it, even of a quote or a backslash.
    """
    for schema in tree.walk():
        if isinstance(schema.get("pattern"), str):
            schema["pattern"] = _without_nul(schema["pattern"])
        # In an open object, a name that no longer matched would escape the pattern's schema.
        if schema.get("additionalProperties") is False and (values := mapping_of(schema, "patternProperties")):
            schema["patternProperties"] = {_without_nul(pattern): value for pattern, value in values.items()}


def matching_only(text: str) -> str:
    escaped = re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
    return f"^{escaped}$"


def limit_length(pattern: str, shortest: int, longest: float) -> str | None:
    """Returns a pattern for matches of `pattern` with a length in a range, or None if it finds none.

    It reads only runs of characters, as in `^[a-z][a-z0-9]*$`. Runs of varying length share the spare length equally.
    """
    runs = _parse_runs(pattern)
    if runs is None:
        return None

    missing = max(shortest - sum(low for _, low, _ in runs), 0)
    for index, (characters, low, high) in reversed(list(enumerate(runs))):
        added = int(min(missing, high - low))
        runs[index] = (characters, low + added, high)
        missing -= added
    spare = longest - sum(low for _, low, _ in runs)
    if missing or spare < 0:
        return None

    num_varying = sum(low < high for _, low, high in runs)
    pieces = []
    for characters, low, high in runs:
        if low < high and spare < math.inf:
            high = min(high, low + spare // num_varying)
            spare -= high - low
            num_varying -= 1
        upper = "" if high == math.inf else int(high)
        pieces.append(f"{characters}{{{low},{upper}}}")
    return f"^{''.join(pieces)}$"


def _without_nul(pattern: str) -> str:
    def mend(match: re.Match[str]) -> str:
        text = match.group()
        if not text.startswith("[^") or text == "[^]":
            return text
        members = text.removeprefix("[^")
        if members.startswith("-"):  # It would make a range with the NUL.
            members = "\\" + members
        return rf"[^\x00{members}"

    return _ESCAPE_OR_CLASS.sub(mend, pattern)


def _parse_runs(pattern: str) -> list[tuple[str, int, float]] | None:
    """Returns each run's characters and its least and greatest length, or None if the pattern has anything else."""
    body = pattern.removeprefix("^")
    runs: list[tuple[str, int, float]] = []
    position = 0
    while run := _RUN.match(body, position):
        characters, quantifier = run.groups()
        runs.append((characters, *_parse_quantifier(quantifier)))
        position = run.end()
    if position == len(body):
        return [*runs, (ANY_CHARACTER, 0, math.inf)]
    return runs if body[position:] == "$" else None


def _parse_quantifier(quantifier: str) -> tuple[int, float]:
    if quantifier in _QUANTIFIERS:
        return _QUANTIFIERS[quantifier]
    low, comma, high = quantifier.strip("{}").partition(",")
    if not comma:
        return int(low), int(low)
    return int(low), int(high) if high else math.inf
