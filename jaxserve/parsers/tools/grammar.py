"""Builds the grammar that constrains a reply to its tools' schemas and to its structured output."""

import json
import re
from collections.abc import Mapping

from jaxserve.grammars.spec import GrammarPart, GrammarSpec
from jaxserve.parsers import reasoning
from jaxserve.parsers.tools.call_format import CallFormat, ToolCallSettings
from jaxserve.parsers.tools.registry import MARKER_TOKENS
from jaxserve_client.checks import invalid
from jaxserve_client.structured_outputs import ANY_OBJECT, OutputConstraint

_MARKER_SPLITTER = re.compile("(" + "|".join(map(re.escape, MARKER_TOKENS)) + ")")


def build_grammar_spec(
    constraint: OutputConstraint | None, tool_settings: ToolCallSettings | None, special_tokens: Mapping[str, int]
) -> GrammarSpec | None:
    """Returns the grammar for a request's reply, or None if the reply is unconstrained."""
    structured_part = None
    if constraint:
        structured_part = GrammarPart(
            kind=constraint.kind,
            text=constraint.text,
            field=constraint.field,
            whitespace=constraint.whitespace,
            closed="throughout" if constraint.disable_additional_properties else "",
        )
    if tool_settings:
        has_strict_tool = any(tool.strict for tool in tool_settings.tools.values())
        if tool_settings.forced or has_strict_tool or structured_part:
            return _spec_with_calls(tool_settings, structured_part, special_tokens)
    if structured_part:
        return GrammarSpec((structured_part,))
    return None


def _spec_with_calls(
    settings: ToolCallSettings, structured_part: GrammarPart | None, special_tokens: Mapping[str, int]
) -> GrammarSpec:
    call_format = settings.format
    parts = _argument_parts(settings)
    rules = _call_rules(settings, special_tokens)
    marker = _literal(call_format.marker, special_tokens)
    optional_marker = ""
    if call_format.optional_marker in special_tokens:
        optional_marker = _token(special_tokens[call_format.optional_marker])

    if settings.forced:  # A forced call leaves no text for a structured output to constrain.
        rules.append(f"start: {marker} calls")
    elif structured_part:
        problem = "cannot be given with tools that may be called"
        if structured_part.kind != "json":
            raise invalid(structured_part.field, f"{problem}; only JSON can")
        if not (marker or optional_marker):  # Calls and JSON both start with a brace, so a token must tell them apart.
            raise invalid(structured_part.field, f"{problem}: the model has no {call_format.optional_marker}")
        rules.append(f"start: part_{len(parts)} | {marker or optional_marker} calls")
        parts.append(structured_part)
    elif call_format.marker:
        marker_token = marker if call_format.marker in special_tokens else None
        rules += _text_then_calls(call_format.marker, marker_token, starts_in_reasoning=settings.starts_in_reasoning)
    else:
        rules += _text_or_calls(call_format, optional_marker)
    return GrammarSpec(tuple(parts), "\n".join(rules))


def _argument_parts(settings: ToolCallSettings) -> list[GrammarPart]:
    """Returns a part for the arguments of each tool. Only a forced or strict tool has its schema enforced."""
    parts = []
    for index, tool in settings.tools.items():
        schema = tool.parameters if settings.forced or tool.strict else ANY_OBJECT
        parts.append(GrammarPart("json", schema, f"tools[{index}].function.parameters", closed="arguments"))
    return parts


def _call_rules(settings: ToolCallSettings, special_tokens: Mapping[str, int]) -> list[str]:
    """Returns the rules `calls`, for all that follows the marker, and `call`, for one call from its name on."""
    call_format = settings.format

    def literal(text: str) -> str:
        return _literal(text, special_tokens)

    alternatives = []
    for part_index, tool in enumerate(settings.tools.values()):
        name = literal(tool.name + call_format.before_arguments)
        alternatives.append(f"{name} part_{part_index} {literal(call_format.after_arguments)}")

    before_first_name = (call_format.opening + call_format.before_name).removeprefix(call_format.marker)
    more_calls = ""
    if settings.parallel and call_format.parallel_calls:
        more_calls = f"({literal(call_format.separator + call_format.before_name)} call)*"
    return [
        f"calls: {literal(before_first_name)} call {more_calls} {literal(call_format.closing)}",
        "call: " + " | ".join(alternatives),
    ]


def _text_or_calls(call_format: CallFormat, optional_marker_token: str) -> list[str]:
    """Returns the start rule for a format with no marker. A reply that starts like a call must be calls."""
    before_calls = f"{optional_marker_token}?" if optional_marker_token else ""
    text = r"/\s*[^\s{](?s:.*)/"
    if call_format.optional_marker:
        text += f" & ~({_text_starting_with(call_format.optional_marker)})"
    return [f"start: TEXT | {before_calls} calls", f"TEXT: {text}"]


def _text_then_calls(marker: str, marker_token: str | None, *, starts_in_reasoning: bool) -> list[str]:
    """Returns the start rule for free text, in which calls must follow wherever the parser would see them begin.

    That is at the marker, whether it is a special token or is spelt out, but never inside a leading reasoning block.
    """
    free_text = f"ANY ({marker_token} calls)?" if marker_token else "ANY"
    up_to_marker = f"ANY {json.dumps(marker)}"
    opens_reasoning = _text_starting_with(reasoning.START_TAG)
    if starts_in_reasoning:
        reasoning_text = "ANY"
        without_closed_reasoning = "ANY"
    else:
        reasoning_text = opens_reasoning
        without_closed_reasoning = f"{free_text} | first_lead calls"
    return [
        f"start: thought reply | {without_closed_reasoning}",
        f"reply: {free_text} | lead calls",
        f"thought[lazy]: {reasoning_text} {json.dumps(reasoning.END_TAG)}",
        f"first_lead[lazy]: ({up_to_marker}) & ~({opens_reasoning})",
        f"lead[lazy]: {up_to_marker}",
        "ANY: /(?s:.*)/",
    ]


def _text_starting_with(prefix: str) -> str:
    return rf"/[ \t\r\n]*/ {json.dumps(prefix)} /(?s:.*)/"


def _literal(text: str, special_tokens: Mapping[str, int]) -> str:
    """Returns Lark for a fixed text. A marker in it that is a special token must come as that token."""
    symbols = []
    for piece in _MARKER_SPLITTER.split(text):
        if piece in MARKER_TOKENS and piece in special_tokens:
            symbols.append(_token(special_tokens[piece]))
        elif piece:
            symbols.append(json.dumps(piece))
    return " ".join(symbols)


def _token(token_id: int) -> str:
    return f"<[{token_id}]>"
