"""Describes and parses the tool calls of Hermes, Qwen3, SmolLM3 and Granite 4: JSON within `<tool_call>` tags."""

import json

from jaxserve.parsers.reader import Parsing, TextReader
from jaxserve.parsers.tools.call_format import CallFormat, CallWriter, FormatFamily
from jaxserve.parsers.tools.json_calls import parse_json_call


def _parse(reader: TextReader, calls: CallWriter) -> Parsing[None]:
    """Reads one call. Its closing tag may be missing, and may follow a brace too many."""
    yield from reader.accept("<tool_call>")
    if not (yield from parse_json_call(reader, calls)):
        return
    yield from reader.accept("}")
    yield from reader.skip_space()
    if (yield from reader.accept("</tool_call>")):
        calls.end()


def write_result(name: str, content: str) -> str:
    """Returns a tool's result as these models know one. Given the bare text, SmolLM3 mostly calls the tool again."""
    result = json.dumps({"name": name, "content": content}, ensure_ascii=False)
    return f"<tool_response>\n{result}\n</tool_response>"


HERMES = CallFormat(
    family="hermes",
    template_pattern=r"<tool_call>(?:\s|\\n)*\{",
    parse=_parse,
    marker="<tool_call>",
    before_name='<tool_call>\n{"name": "',
    before_arguments='", "arguments": ',
    after_arguments="}\n</tool_call>",
    separator="\n",
    marker_tokens=("<tool_call>", "</tool_call>"),
)

FAMILY = FormatFamily(formats=(HERMES,), default=HERMES)
