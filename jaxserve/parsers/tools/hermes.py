"""Describes and parses the tool calls of Hermes and Qwen: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""

from jaxserve.parsers.reader import Parsing, TextReader
from jaxserve.parsers.tools.call_format import CallFormat, FormatFamily, ParsedCall
from jaxserve.parsers.tools.json_calls import parse_json_call


def _parse(reader: TextReader) -> Parsing[list[ParsedCall] | None]:
    """Reads one call. Its closing tag may be missing at the end of the reply."""
    call = yield from parse_json_call(reader)
    if call is None:
        return None
    if (yield from reader.accept("</tool_call>")):
        return [call]
    if (yield from reader.at_end()):
        return [call]
    return None


HERMES = CallFormat(
    family="hermes",
    template_pattern=r"<tool_call>(?:\s|\\n)*\{",
    parse=_parse,
    marker="<tool_call>",
    before_name='<tool_call>\n{"name": "',
    before_arguments='", "arguments": ',
    after_arguments="}\n</tool_call>",
    separator="\n",
)

FAMILY = FormatFamily(formats=(HERMES,), default=HERMES, marker_tokens=("<tool_call>", "</tool_call>"))
