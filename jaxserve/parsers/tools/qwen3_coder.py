"""Describes and parses the tool calls of Qwen3-Coder and of Qwen3.5 and later: `<function=NAME>`, and tagged values."""

import re
from functools import partial

from jaxserve.grammars.spec import TagNotation
from jaxserve.parsers.reader import Markers, Parsing, TextReader
from jaxserve.parsers.symbols import Symbols
from jaxserve.parsers.tools.call_format import NAME_RUN, CallFormat, CallWriter, FormatFamily
from jaxserve.parsers.tools.tagged_values import TaggedArguments, tagged_pairs

_KEY = re.compile(r"[^<>\n]*")
_VALUE_ENDINGS = Markers("\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>")


def _parse(reader: TextReader, calls: CallWriter) -> Parsing[None]:
    """Reads one call. The model may leave out `<tool_call>`, and then only the name of a tool makes this a call."""
    is_marked = yield from reader.accept("<tool_call>")
    yield from reader.skip_space()
    if not (yield from reader.accept("<function=")):
        return
    name = yield from reader.take_while(NAME_RUN)
    if not (yield from reader.accept(">")) or not (is_marked or calls.settings.find(name)):
        return
    yield from reader.skip_space()
    has_argument = yield from reader.accept("<parameter=")
    is_closed = not has_argument and (yield from reader.accept("</function>"))
    if not (has_argument or is_closed) or not calls.start(name):
        return

    arguments = TaggedArguments(reader, calls.settings.argument_types(name), calls.add_arguments)
    ends_here = partial(_ends_value, reader, arguments)
    while has_argument:
        key = yield from reader.take_while(_KEY)
        yield from reader.accept(">\n", ">")
        if not (yield from arguments.copy_argument(key.strip(), _VALUE_ENDINGS, ends_here)):
            return
        yield from reader.accept("\n</parameter>", "</parameter>")
        yield from reader.skip_space()
        has_argument = yield from reader.accept("<parameter=")
        is_closed = not has_argument and (yield from reader.accept("</function>"))
    if reader.cut_off and not is_closed:
        return
    arguments.close()
    yield from reader.skip_space()
    yield from reader.accept("</tool_call>")
    calls.end()


def _ends_value(reader: TextReader, arguments: TaggedArguments) -> Parsing[bool]:
    """Says whether the tag here ends a value, by what follows it. Models sometimes leave out the closing tag."""
    yield from reader.accept("\n")
    has_closing_tag = yield from reader.accept("</parameter>")
    yield from reader.skip_space()
    if (yield from reader.accept("<parameter=")):
        return has_closing_tag or (yield from reader.take_while(_KEY)) in arguments.missing_keys
    if not (yield from reader.accept("</function>")):
        return (yield from reader.at_end())
    yield from reader.skip_space()
    if has_closing_tag:
        return (yield from reader.accept("</tool_call>", "<function=")) or (yield from reader.at_end())
    yield from reader.accept("</tool_call>")
    yield from reader.skip_space()
    return (yield from reader.accept("<tool_call>")) or ((yield from reader.at_end()) and not reader.cut_off)


def _write_arguments(arguments: str) -> str:
    return "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in tagged_pairs(arguments))


def _notation(symbols: Symbols) -> TagNotation:
    return TagNotation(
        before_key=symbols.literal("<parameter="),
        before_value=symbols.literal(">\n"),
        delimiter=symbols.delimiter("\n</parameter>"),
        after_value=symbols.literal("\n"),
        ambiguous=r"(</parameter>[ \t\r\n]*|\n)<(parameter=|/function>)",
    )


QWEN_XML = CallFormat(
    family="qwen3_coder",
    template_pattern=r"<tool_call>(?:\s|\\n)*<function=[^>]*>(?:\s|\\n)*<parameter=",
    parse=_parse,
    marker="<tool_call>",
    optional_marker="<function=",
    before_name="<tool_call>\n<function=",
    before_arguments=">\n",
    after_arguments="</function>\n</tool_call>",
    separator="\n",
    marker_tokens=("<tool_call>", "</tool_call>"),
    write_arguments=_write_arguments,
    notation=_notation,
)

FAMILY = FormatFamily(formats=(QWEN_XML,), default=QWEN_XML)
