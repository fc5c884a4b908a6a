"""Describes and parses the tool calls of Llama 3.1 to 3.3: `{"name": ..., "parameters": ...}`, with no marker."""

import re

from jaxserve.parsers.reader import Parsing, TextReader
from jaxserve.parsers.tools.call_format import CallFormat, CallWriter, FormatFamily
from jaxserve.parsers.tools.json_calls import parse_json_call

_PYTHON_TAG = "<|python_tag|>"
_SEPARATORS = re.compile(r"[\s;]*")


def _parse(reader: TextReader, calls: CallWriter) -> Parsing[None]:
    """Reads all the calls, at the start of the reply or after the tag."""
    yield from reader.skip_space()
    yield from reader.accept(_PYTHON_TAG)
    while (yield from parse_json_call(reader, calls, unmarked=True)):
        calls.end()
        yield from reader.take_while(_SEPARATORS)
        yield from reader.accept(_PYTHON_TAG)
        reader.mark()  # What follows is text, unless it is another call.
        calls.started = False


LLAMA3_JSON = CallFormat(
    family="llama3_json",
    template_pattern=r'\{"name": "[^"]*", "parameters"',
    parse=_parse,
    marker="",
    optional_marker=_PYTHON_TAG,
    before_name='{"name": "',
    before_arguments='", "parameters": ',
    after_arguments="}",
    separator="; ",
    marker_tokens=(_PYTHON_TAG,),
    parallel_calls=False,
)

FAMILY = FormatFamily(formats=(LLAMA3_JSON,), default=LLAMA3_JSON)
