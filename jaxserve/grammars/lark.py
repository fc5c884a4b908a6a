"""Writes a `GrammarSpec` as one grammar in llguidance's Lark, or says which part is at fault, and where."""

import json
import re
import time
from typing import Any

from llguidance import LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from jaxserve.grammars.matching import error_of, start_matching
from jaxserve.grammars.notations.rules import NotationError, argument_rules
from jaxserve.grammars.schemas import rewrites, unions
from jaxserve.grammars.schemas.tree import Schema, SchemaError
from jaxserve.grammars.spec import CPU_SECONDS, GrammarPart, GrammarRejection, GrammarSpec, Verdict

# What may stand between two tokens of JSON. With no bound, a small model pads until it runs out of tokens.
DEFAULT_WHITESPACE = r" |\n[ \t]{0,20}"

_GBNF_RULE = re.compile(r"^\s*[\w-]+\s*::=", re.MULTILINE)

# Patterns in llguidance's errors, and what the user is told in their place.
_ERROR_REWRITES = {
    r" while processing json-schema:.*": "",
    r"Unimplemented keys: (.*)": r"these keywords cannot be enforced: \1; leave them out",
    r"oneOf constraints are not supported.*": unions.OVERLAP,
    r"(look-around, .* is not supported)$": r"\1; write the pattern without it",
    r"Resource ('.*') is not present.*": r"the $ref \1 leads outside the schema, and nothing is fetched",
}


def write(spec: GrammarSpec, tokenizer: LLTokenizer) -> Verdict:
    """Returns the grammar in Lark, once llguidance has compiled it, or else a rejection."""
    if spec.parts and spec.parts[0].kind == "grammar":
        return _write_users_grammar(spec, tokenizer)

    part_rules = []
    for index, part in enumerate(spec.parts):
        try:
            if part.notation is None:
                part_rules.append(_part_rule(f"part_{index}", part))
                continue
            # A notation's rules read only the keywords that llguidance enforces, so it has to accept the schema first.
            if rejection := _diagnose_part(part, tokenizer):
                return rejection
            part_rules += argument_rules(f"part_{index}", part, _prepare_schema(part), _json_rule)
        except SchemaError as problem:
            return GrammarRejection(part.field, str(problem))
        except NotationError as problem:
            return GrammarRejection(part.field, f"cannot be enforced in this model's format of tool calls: {problem}")

    grammar = "\n".join([spec.rules or "start: part_0", *part_rules])
    error = _compile_error(grammar, tokenizer)
    if not error:
        return grammar
    for part in spec.parts:
        if rejection := _diagnose_part(part, tokenizer):
            return rejection
    return GrammarRejection("tools", f"cannot be compiled together: {_reword(error)}")


def _write_users_grammar(spec: GrammarSpec, tokenizer: LLTokenizer) -> Verdict:
    """Checks a grammar that the user wrote, and nests it in the server's rules if there are any."""
    [part] = spec.parts
    verdict = _convert_gbnf(part, tokenizer) if _GBNF_RULE.search(part.text) else _check_lark(part, tokenizer)
    if isinstance(verdict, GrammarRejection) or not spec.rules:
        return verdict
    grammar = f"{spec.rules}\npart_0: %lark {{\n{verdict}\n}}"
    if error := _compile_error(grammar, tokenizer):
        return GrammarRejection(part.field, f"cannot follow the model's reasoning: {_reword(error)}")
    return grammar


def _check_lark(part: GrammarPart, tokenizer: LLTokenizer) -> Verdict:
    error = _compile_error(part.text, tokenizer)
    if not error:
        return part.text
    error = re.sub(r"^(?:at )?(\d+)\((\d+)\)", r"line \1, column \2", error)
    return GrammarRejection(part.field, f"is not a usable Lark grammar: {error}")


def _convert_gbnf(part: GrammarPart, tokenizer: LLTokenizer) -> Verdict:
    try:
        grammar = gbnf_to_lark(part.text)
    except Exception as exception:  # The converter raises nothing narrower.
        one_line = " ".join(str(exception).split())
        return GrammarRejection(part.field, f"is not a usable GBNF grammar: {one_line[:400]}")
    if error := _compile_error(grammar, tokenizer):
        return GrammarRejection(part.field, f"is not a usable GBNF grammar: {_reword(error)}")
    return grammar


def _part_rule(name: str, part: GrammarPart) -> str:
    """Returns the Lark rule for a JSON schema, a list of choices or a regex."""
    if part.kind == "json":
        schema = _prepare_schema(part)
        is_tool_without_arguments = part.closed == "arguments" and schema.get("properties") == {}
        whitespace = "" if is_tool_without_arguments else part.whitespace
        return _json_rule(name, schema, whitespace)

    if part.kind == "choice":
        body = " | ".join(json.dumps(choice) for choice in json.loads(part.text))
    else:
        body = f"/{regex_to_lark(part.text)}/"
    # The body is one terminal, because in a rule the parser would try the alternatives one by one.
    terminal = name.upper()
    return f"{name}: {terminal}\n{terminal}: {body}"


def _prepare_schema(part: GrammarPart) -> Schema:
    """Returns a part's schema with only keywords that llguidance enforces, or raises a `SchemaError`."""
    return rewrites.prepare(part).root


def _json_rule(name: str, schema: Schema, whitespace: str | None) -> str:
    """Returns the Lark rule for a schema. The request's whitespace comes first, then the schema's, then the default."""
    options: Any = schema.get("x-guidance", {})
    if isinstance(options, dict):
        schema_sets_whitespace = any(option in options for option in rewrites.WHITESPACE_OPTIONS)
        if whitespace is None and not schema_sets_whitespace:
            whitespace = DEFAULT_WHITESPACE
        if whitespace is not None:
            options = options | {"whitespace_pattern": whitespace or None, "whitespace_flexible": bool(whitespace)}
    schema_text = json.dumps(schema | {"x-guidance": options}, ensure_ascii=False)
    return f"{name}: %json {schema_text}"


def _diagnose_part(part: GrammarPart, tokenizer: LLTokenizer) -> GrammarRejection | None:
    """Compiles one part alone. If that fails, returns a rejection that says where in the part the error lies."""
    error = _reword(_compile_error(_part_rule("start", part), tokenizer))
    if not error:
        return None
    if part.kind != "json":
        return GrammarRejection(part.field, f"cannot be used: {error}")
    if part.whitespace and _compile_error(_json_rule("start", {}, part.whitespace), tokenizer):
        return GrammarRejection(part.field, f"has a whitespace_pattern that cannot be used: {error}")

    deadline = time.process_time() + CPU_SECONDS / 4

    def has_same_error(subschema: Schema) -> bool:
        if time.process_time() >= deadline:
            return False
        subschema_error = _compile_error(_json_rule("start", subschema, None), tokenizer)
        return _reword(subschema_error) == error

    tree = rewrites.prepare(part)
    culprit = tree.locate_error(has_same_error)
    return GrammarRejection(part.field, str(tree.error(culprit, error)))


def _compile_error(grammar: str, tokenizer: LLTokenizer) -> str:
    """Returns llguidance's error for a grammar, or an empty string if it compiles."""
    return error_of(start_matching(tokenizer, grammar))


def _reword(error: str) -> str:
    """Rewords llguidance's error for a user. Its position is dropped, since it is in Lark that the user never saw."""
    error = re.sub(r"^(?:at )?\d+\(\d+\): (?:failed to compile JSON schema: )?", "", error)
    for pattern, replacement in _ERROR_REWRITES.items():
        error = re.sub(pattern, replacement, error)
    return error
