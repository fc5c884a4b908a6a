"""The calls that one request may or must make, and the grammar that holds its reply to them and to its structure."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from jaxserve.grammars.spec import GrammarSpec, Part
from jaxserve.parsers.tools.registry import MARKS, PYTHON_TAG, CallFormat
from jaxserve_client.checks import invalid
from jaxserve_client.structures import ANY_OBJECT, Structure
from jaxserve_client.tools import Tool


@dataclass(frozen=True)
class Calling:
    format: CallFormat
    tools: Mapping[int, Tool]  # By their place in the request.
    forced: bool
    several: bool
    shaped: bool = False  # The reply is either calls or JSON.
    thinking: bool = False  # The prompt has opened a <think> block.


def outline(structure: Structure | None, calling: Calling | None, special: Mapping[str, int]) -> GrammarSpec | None:
    """None if the reply is free. A forced call leaves no text for a structure to shape."""
    text = structure and Part(
        structure.kind, structure.text, structure.field, structure.whitespace, "throughout" if structure.closed else ""
    )
    if not calling or not (calling.forced or text or any(tool.strict for tool in calling.tools.values())):
        return GrammarSpec((text,)) if text else None

    def literal(words: str) -> str:
        pieces = filter(None, re.split(f"({'|'.join(map(re.escape, MARKS))})", words))
        return " ".join(
            f"<[{special[each]}]>" if each in MARKS and each in special else json.dumps(each) for each in pieces
        )

    form, parts, calls = calling.format, list[Part](), list[str]()
    for index, tool in calling.tools.items():
        schema = tool.parameters if calling.forced or tool.strict else ANY_OBJECT
        calls.append(f"{literal(tool.name + form.between)} part_{len(parts)} {literal(form.after)}")
        parts.append(Part("json", schema, f"tools[{index}].function.parameters", closed="arguments"))
    more = f"({literal(form.separator + form.before)} call)*" if calling.several and form.several else ""
    marker, lead = literal(form.marker), literal((form.opening + form.before).removeprefix(form.marker))
    rules = [f"calls: {lead} call {more} {literal(form.closing)}", f"call: {' | '.join(calls)}"]
    tag = f"<[{special[PYTHON_TAG]}]>" if PYTHON_TAG in special else ""

    if calling.forced:
        rules.append(f"start: {marker} calls")
    elif text and text.kind != "json":
        raise invalid(text.field, "cannot be given with tools that may be called; only JSON can")
    elif text:
        if not (marker or tag):  # Both would start with a brace, so a token has to say which of them it is.
            raise invalid(text.field, f"cannot be given with tools that may be called: the model has no {PYTHON_TAG}")
        rules.append(f"start: part_{len(parts)} | {marker or tag} calls")
        parts.append(text)
    elif not form.marker:
        rules += [
            f"start: TEXT | {tag and f'{tag}?'} calls",
            rf"TEXT: /\s*[^\s{{](?s:.*)/ & ~({_starting(PYTHON_TAG)})",
        ]
    else:
        token = marker if form.marker in special else None
        rules += _text_then_calls(form.marker, token, thinking=calling.thinking)
    return GrammarSpec(tuple(parts), "\n".join(rules))


def _starting(words: str) -> str:
    return rf"/[ \t\r\n]*/ {json.dumps(words)} /(?s:.*)/"


def _text_then_calls(marker: str, token: str | None, *, thinking: bool) -> list[str]:
    """Where the parser would see a call begin, one must follow: at the marker, even spelt out, but not in thought."""
    lead, thought = f"ANY {json.dumps(marker)}", "ANY" if thinking else _starting("<think>")
    free = f"ANY ({token} calls)?" if token else "ANY"
    return [
        f"start: thought reply | {'ANY' if thinking else f'{free} | first_lead calls'}",
        f"reply: {free} | lead calls",
        f'thought[lazy]: {thought} "</think>"',
        f"first_lead[lazy]: ({lead}) & ~({_starting('<think>')})",
        f"lead[lazy]: {lead}",
        "ANY: /(?s:.*)/",
    ]
