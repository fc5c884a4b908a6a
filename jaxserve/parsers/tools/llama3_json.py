"""Describes and parses the tool calls of Llama 3.1 to 3.3: `{"name": ..., "parameters": ...}` as the whole reply."""

from jaxserve.parsers.reader import Parsing, TextReader
from jaxserve.parsers.tools.call_format import CallFormat, FormatFamily, ParsedCall
from jaxserve.parsers.tools.json_calls import parse_json_call

_PYTHON_TAG = "<|python_tag|>"


def _parse(reader: TextReader) -> Parsing[list[ParsedCall] | None]:
    """Reads all the calls. Nothing marks them, so they count only if they are the whole reply and have arguments."""
    yield from reader.skip_space()
    yield from reader.accept(_PYTHON_TAG)
    calls = []
    while True:
        call = yield from parse_json_call(reader, require_arguments=True)
        if call is None:
            return None
        calls.append(call)
        yield from reader.take_while(r"[\s;]")
        if (yield from reader.at_end()):
            return calls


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
    parallel_calls=False,
)

# Its pattern is plain JSON, which other formats may contain too, so it is tried last.
FAMILY = FormatFamily(formats=(LLAMA3_JSON,), default=LLAMA3_JSON, priority=-1)
