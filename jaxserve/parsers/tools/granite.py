"""Describes and parses the tool calls of Granite 3: `<|tool_call|>`, and then a JSON list."""

from jaxserve.parsers.reader import Parsing, TextReader
from jaxserve.parsers.tools.call_format import CallFormat, CallWriter, FormatFamily
from jaxserve.parsers.tools.json_calls import parse_json_list

_MARKER = "<|tool_call|>"
_SPELT_MARKER = "<tool_call>"  # Granite 3.1 and later often write this in its place.


def _parse(reader: TextReader, calls: CallWriter) -> Parsing[None]:
    yield from reader.accept(_MARKER, _SPELT_MARKER)
    yield from reader.skip_space()
    if (yield from reader.accept("[")):
        yield from parse_json_list(reader, calls)


GRANITE = CallFormat(
    family="granite",
    template_pattern=r"<\|tool_call\|>",
    parse=_parse,
    marker=_MARKER,
    optional_marker=_SPELT_MARKER,
    before_name='{"name": "',
    before_arguments='", "arguments": ',
    after_arguments="}",
    separator=", ",
    opening=f"{_MARKER}[",
    closing="]",
    marker_tokens=(_MARKER, _SPELT_MARKER),
)

FAMILY = FormatFamily(formats=(GRANITE,), default=GRANITE)
