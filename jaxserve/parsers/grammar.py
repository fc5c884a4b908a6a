"""Builds the grammar that constrains a reply to its tools' schemas and its structured output, after any reasoning."""

import json
from collections.abc import Mapping

from jaxserve.grammars.spec import GrammarPart, GrammarSpec
from jaxserve.parsers.reasoning import HARMONY
from jaxserve.parsers.settings import ReplySettings
from jaxserve.parsers.symbols import Symbols
from jaxserve.parsers.tools import openai
from jaxserve.parsers.tools.call_format import ToolCallSettings
from jaxserve_client.checks import invalid
from jaxserve_client.structured_outputs import ANY_OBJECT, OutputConstraint

_SPACE = r"/[ \t\r\n]*/"


def build_grammar_spec(settings: ReplySettings, special_tokens: Mapping[str, int]) -> GrammarSpec | None:
    """Returns the grammar for a request's reply, or None if the reply is unconstrained."""
    if not settings.needs_grammar:
        return None
    symbols = Symbols(settings.marker_tokens, special_tokens)
    tools = settings.tools
    parts = _argument_parts(tools, symbols) if tools else []

    text = "ANY"
    if settings.constraint and not (tools and tools.forced):  # A forced call leaves no text to constrain.
        if tools and settings.constraint.kind != "json":
            raise invalid(settings.constraint.field, "cannot be given with tools that may be called; only JSON can")
        text = f"part_{len(parts)}"
        parts.append(_structured_part(settings.constraint))

    if settings.reasoning is HARMONY:
        start = openai.start_rule(settings, symbols, text)
    else:
        answer = _text_or_calls(settings, tools, symbols, text) if tools else text
        start = _after_reasoning(settings, symbols, answer)
    if start == "part_0":
        return GrammarSpec(tuple(parts))
    return GrammarSpec(tuple(parts), "\n".join([f"start: {start}", *symbols.rules]))


def _structured_part(constraint: OutputConstraint) -> GrammarPart:
    return GrammarPart(
        kind=constraint.kind,
        text=constraint.text,
        field=constraint.field,
        whitespace=constraint.whitespace,
        closed="throughout" if constraint.disable_additional_properties else "",
        strict=constraint.strict,
    )


def _argument_parts(tools: ToolCallSettings, symbols: Symbols) -> list[GrammarPart]:
    """Returns a part for the arguments of each tool. Only a forced or strict tool has its schema enforced."""
    notation = tools.format.notation(symbols) if tools.format.notation else None
    parts = []
    for index, tool in tools.tools.items():
        schema = tool.schema if tools.forced or tool.strict else ANY_OBJECT
        field = f"tools[{index}].function.parameters (of {tool.name})"
        parts.append(
            GrammarPart("json", schema, field, closed="arguments", strict=bool(tool.strict), notation=notation)
        )
    return parts


def _after_reasoning(settings: ReplySettings, symbols: Symbols, answer: str) -> str:
    """Returns the symbols for a reply in which the model may reason first. It cannot end within its reasoning."""
    reasoning = settings.reasoning
    if reasoning is None or settings.reasoning_state in ("closed", "answering"):
        return answer
    is_free_text = not settings.constraint and not (settings.tools and settings.tools.forced)
    thought = symbols.text_through(reasoning.end)
    if not (is_free_text or settings.has_exact_text):
        thought += r" /\n{1,2}/?"
    if settings.reasoning_state == "open":
        return f"{thought} ({answer})"

    # Elsewhere whitespace could start only reasoning, and a model that wanted neither would have to reason.
    space = _SPACE if is_free_text else ""
    if symbols.has_token(reasoning.start):
        opening = f"{space} {symbols.literal(reasoning.start)}"
    else:
        opening = symbols.first_match(f"{space} {json.dumps(reasoning.start)}")
    return f"({opening} {thought})? ({answer})"


def _text_or_calls(settings: ReplySettings, tools: ToolCallSettings, symbols: Symbols, text: str) -> str:
    """Returns the symbols for an answer that may or must have calls. They follow wherever the parser sees a start."""
    call_format = tools.format
    symbols.rules += _call_rules(tools, symbols)
    marker = symbols.literal(call_format.marker)
    if tools.forced:
        return f"{marker} calls"
    if call_format.marker:
        if settings.constraint:
            return f"{text} | {marker} calls"
        alternatives = ["ANY", f"{symbols.text_through(call_format.marker)} calls"]
        if call_format.optional_marker and call_format.before_name.endswith(call_format.optional_marker):
            alternatives.append(f"{symbols.text_through(call_format.optional_marker)} named_calls")
        elif call_format.optional_marker:
            alternatives.append(f"{symbols.text_through(call_format.optional_marker)} calls")
        return " | ".join(alternatives)

    tag = call_format.optional_marker
    if settings.constraint:
        if not symbols.has_token(tag):  # Calls and JSON both start with a brace, so a token must tell them apart.
            problem = f"cannot be given with tools that may be called: the model has no {tag}"
            raise invalid(settings.constraint.field, problem)
        return f"{text} | {symbols.literal(tag)} calls"
    # With no marker, a reply that starts like a call must be calls.
    symbols.rules.append(rf"TEXT: /\s*[^\s{{](?s:.*)/ & ~({_SPACE} {json.dumps(tag)} ANY)")
    optional_tag = f"{symbols.literal(tag)}?" if symbols.has_token(tag) else ""
    return f"TEXT | {optional_tag} calls"


def _call_rules(tools: ToolCallSettings, symbols: Symbols) -> list[str]:
    """Returns the rules for the calls from after the marker, for the same from the first name, and for one call."""
    call_format = tools.format
    literal = symbols.literal
    alternatives = []
    for part_index, tool in enumerate(tools.tools.values()):
        name = literal(tool.name + call_format.before_arguments)
        alternatives.append(f"{name} part_{part_index} {literal(call_format.after_arguments)}")

    before_first_name = (call_format.opening + call_format.before_name).removeprefix(call_format.marker)
    more_calls = ""
    if tools.parallel and call_format.parallel_calls:
        more_calls = f"({literal(call_format.separator + call_format.before_name)} call)*"
    return [
        f"calls: {literal(before_first_name)} named_calls",
        f"named_calls: call {more_calls} {literal(call_format.closing)}",
        "call: " + " | ".join(alternatives),
    ]
