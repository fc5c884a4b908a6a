"""Writes an outline out as one grammar in llguidance's Lark, or says which part is at fault, and where."""

import json
import re
import time
from collections.abc import Callable
from typing import Any

from llguidance import LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from jaxserve.grammars import schemas
from jaxserve.grammars.matching import error_of, start_matching
from jaxserve.grammars.spec import CPU_SECONDS, Fault, GrammarSpec, Part, Verdict

# Between two tokens of JSON. Left free, a small model pads until it runs out of tokens.
WHITESPACE = r" |\n[ \t]{0,20}"

Error = Callable[[str], str]  # That of a grammar, or nothing.

_HINTS = {
    r" while processing json-schema:.*": "",
    r"Unimplemented keys: (.*)": r"these keywords cannot be enforced: \1; leave them out",
    r"(Unknown format: .*)": r"\1; leave it out, or give a pattern",
    r"(oneOf constraints are not supported).*": r"\1 where the alternatives may overlap; use anyOf",
    r"Resource ('.*') is not present.*": r"the $ref \1 leads outside the schema, and nothing is fetched",
}


def write(outline: GrammarSpec, tokenizer: LLTokenizer) -> Verdict:
    def error(grammar: str) -> str:
        return error_of(start_matching(tokenizer, grammar))

    first = outline.parts[0]
    if first.kind == "grammar":
        return _own_grammar(first, error)
    for part in outline.parts:
        if part.kind == "json" and (objection := schemas.objection(json.loads(part.text))):
            return Fault(part.field, objection)
    rules = [_rule(f"part_{index}", part) for index, part in enumerate(outline.parts)]
    grammar = "\n".join([outline.rules or "start: part_0", *rules])
    if not (whole := error(grammar)):
        return grammar
    faults = (_fault(part, error) for part in outline.parts)
    return next(filter(None, faults), Fault("tools", f"cannot be compiled together: {_plain(whole)}"))


def _own_grammar(part: Part, error: Error) -> Verdict:
    if not re.search(r"^\s*[\w-]+\s*::=", part.text, re.MULTILINE):
        complaint = re.sub(r"^(?:at )?(\d+)\((\d+)\)", r"line \1, column \2", error(part.text))
        return Fault(part.field, f"is not a usable Lark grammar: {complaint}") if complaint else part.text
    try:
        grammar = gbnf_to_lark(part.text)
    except Exception as problem:  # The converter raises nothing narrower.
        return Fault(part.field, f"is not a usable GBNF grammar: {' '.join(str(problem).split())[:400]}")
    return Fault(part.field, f"is not a usable GBNF grammar: {_plain(found)}") if (found := error(grammar)) else grammar


def _rule(name: str, part: Part) -> str:
    if part.kind == "json":
        schema = _schema(part)
        no_arguments = part.closed == "arguments" and schema.get("properties") == {}
        return _json_rule(name, schema, "" if no_arguments else part.whitespace)
    # As one terminal: a parser would try the alternatives one by one.
    choices = " | ".join(map(json.dumps, json.loads(part.text))) if part.kind == "choice" else ""
    return f"{name}: {name.upper()}\n{name.upper()}: {choices or '/' + regex_to_lark(part.text) + '/'}"


def _schema(part: Part) -> schemas.Schema:
    schema: schemas.Schema = json.loads(part.text)
    if part.closed == "arguments":
        schema.setdefault("type", "object")
    if part.closed:
        schemas.close(schema, throughout=part.closed == "throughout")
    schemas.keep_dates_real(schema)
    return schema


def _json_rule(name: str, schema: schemas.Schema, whitespace: str | None) -> str:
    options: Any = schema.get("x-guidance", {})
    if isinstance(options, dict) and (whitespace is not None or options.keys().isdisjoint(schemas.OWN_WHITESPACE)):
        pattern = WHITESPACE if whitespace is None else whitespace
        options = options | {"whitespace_pattern": pattern or None, "whitespace_flexible": bool(pattern)}
    return f"{name}: %json {json.dumps(schema | {'x-guidance': options}, ensure_ascii=False)}"


def _fault(part: Part, error: Error) -> Fault | None:
    if not (found := _plain(error(_rule("start", part)))):
        return None
    if part.kind != "json":
        return Fault(part.field, f"cannot be used: {found}")
    if part.whitespace and error(_json_rule("start", {}, part.whitespace)):
        return Fault(part.field, f"has a whitespace_pattern that cannot be used: {found}")
    give_up = time.process_time() + CPU_SECONDS / 4

    def has_the_fault(schema: schemas.Schema) -> bool:
        return time.process_time() < give_up and _plain(error(_json_rule("start", schema, None))) == found

    return Fault(part.field, f"cannot be used, at {schemas.locate(_schema(part), has_the_fault)[:400]}: {found}")


def _plain(error: str) -> str:
    """Without its place in our own Lark, which would mean nothing to a user."""
    error = re.sub(r"^(?:at )?\d+\(\d+\): (?:failed to compile JSON schema: )?", "", error)
    for pattern, hint in _HINTS.items():
        error = re.sub(pattern, hint, error)
    return error
