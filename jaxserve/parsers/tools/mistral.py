"""Describes and parses the tool calls of Mistral: `[TOOL_CALLS]`, and then a JSON list or `NAME[ARGS]{...}`."""

import hashlib
import re
from dataclasses import replace

from jaxserve.parsers.reader import Parsing, TextReader
from jaxserve.parsers.tools.call_format import NAME_RUN, CallFormat, CallWriter, FormatFamily
from jaxserve.parsers.tools.json_calls import parse_json_list
from jaxserve.parsers.tools.json_text import copy_value

_MARKER_TOKENS = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")


def _parse(reader: TextReader, calls: CallWriter) -> Parsing[None]:
    """Reads calls in any of Mistral's formats, whichever of them the chat template uses."""
    yield from reader.accept("[TOOL_CALLS]")
    yield from reader.skip_space()
    name = yield from reader.take_while(NAME_RUN)
    if not name:
        if (yield from reader.accept("[")):
            yield from parse_json_list(reader, calls)
        return
    if (yield from reader.accept("[CALL_ID]")):
        yield from reader.take_while(NAME_RUN)
    if (yield from reader.accept("[ARGS]")):
        yield from reader.skip_space()
    if (yield from reader.peek()) != "{" or not calls.start(name):
        return
    if (yield from copy_value(reader, calls.add_arguments)):
        calls.end()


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
    marker_tokens=_MARKER_TOKENS,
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
    marker_tokens=_MARKER_TOKENS,
    convert_id=_convert_id,
)
# The id in the reply is a constant. The client gets a new one for each call.
MISTRAL_WITH_ID = replace(MISTRAL_BY_NAME, template_pattern=r"\[CALL_ID\]", before_arguments="[CALL_ID]a1b2c3d4e[ARGS]")

FAMILY = FormatFamily(formats=(MISTRAL_WITH_ID, MISTRAL_BY_NAME, MISTRAL_SPACED, MISTRAL), default=MISTRAL)
