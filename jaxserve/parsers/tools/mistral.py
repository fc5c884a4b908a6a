"""Describes and parses the tool calls of Mistral: `[TOOL_CALLS]`, and then a JSON list or `NAME[ARGS]{...}`."""

import hashlib
import re
from dataclasses import replace

from jaxserve.parsers.reader import Parsing, TextReader
from jaxserve.parsers.tools.call_format import CallFormat, FormatFamily, ParsedCall
from jaxserve.parsers.tools.json_calls import is_json_object, parse_json_call
from jaxserve_client.tools import NAME_CHARACTER


def _parse(reader: TextReader) -> Parsing[list[ParsedCall] | None]:
    """Reads calls in any of Mistral's formats, whichever of them the chat template uses."""
    yield from reader.skip_space()
    if (yield from reader.accept("[")):
        return (yield from _parse_json_list(reader))
    return (yield from _parse_named_call(reader))


def _parse_json_list(reader: TextReader) -> Parsing[list[ParsedCall] | None]:
    calls = []
    while True:
        call = yield from parse_json_call(reader)
        if call is None:
            return None
        calls.append(call)
        if (yield from reader.accept("]")):
            return calls
        if not (yield from reader.accept(",")):
            return None


def _parse_named_call(reader: TextReader) -> Parsing[list[ParsedCall] | None]:
    name = yield from reader.take_while(NAME_CHARACTER)
    if (yield from reader.accept("[CALL_ID]")):
        yield from reader.take_while(r"\w")
    yield from reader.accept("[ARGS]")
    arguments = yield from reader.take_json_object()
    if arguments is None or not is_json_object(arguments):
        return None
    return [ParsedCall(name, arguments)]


def _convert_id(call_id: str) -> str:
    """Hashes an id that is not nine letters or digits, since Mistral's chat templates refuse any other."""
    if re.fullmatch("[a-zA-Z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


MISTRAL = CallFormat(
    family="mistral",
    template_pattern=r"\[TOOL_CALLS\]",
    parse=_parse,
    marker="[TOOL_CALLS]",
    before_name='{"name": "',
    before_arguments='", "arguments": ',
    after_arguments="}",
    separator=", ",
    opening="[TOOL_CALLS][",
    closing="]",
    convert_id=_convert_id,
)
MISTRAL_SPACED = replace(MISTRAL, template_pattern=r"\[TOOL_CALLS\] \[", opening="[TOOL_CALLS] [")

MISTRAL_BY_NAME = CallFormat(
    family="mistral",
    template_pattern=r"\[ARGS\]",
    parse=_parse,
    marker="[TOOL_CALLS]",
    before_name="[TOOL_CALLS]",
    before_arguments="[ARGS]",
    after_arguments="",
    separator="",
    convert_id=_convert_id,
)
# The id in the reply is a constant. The client gets a new one for each call.
MISTRAL_WITH_ID = replace(MISTRAL_BY_NAME, template_pattern=r"\[CALL_ID\]", before_arguments="[CALL_ID]a1b2c3d4e[ARGS]")

FAMILY = FormatFamily(
    formats=(MISTRAL_WITH_ID, MISTRAL_BY_NAME, MISTRAL_SPACED, MISTRAL),
    default=MISTRAL,
    marker_tokens=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    priority=1,
)
