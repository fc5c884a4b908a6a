"""Describes and parses the tool calls of GLM-4.5 to 4.7: `<tool_call>NAME`, and then tagged keys and values."""

from dataclasses import replace
from functools import partial

from jaxserve.grammars.spec import TagNotation
from jaxserve.parsers.reader import Markers, Parsing, TextReader
from jaxserve.parsers.symbols import Symbols
from jaxserve.parsers.tools.call_format import NAME_RUN, CallFormat, CallWriter, FormatFamily
from jaxserve.parsers.tools.tagged_values import TaggedArguments, tagged_pairs

_KEY_ENDINGS = Markers("</arg_key>", "</tool_call>")
_VALUE_ENDINGS = Markers("</arg_value>", "</tool_call>")


def _parse(reader: TextReader, calls: CallWriter) -> Parsing[None]:
    """Reads one call, with line breaks between its tags or without."""
    yield from reader.accept("<tool_call>")
    yield from reader.skip_space()
    name = yield from reader.take_while(NAME_RUN)
    yield from reader.skip_space()
    has_argument = yield from reader.accept("<arg_key>")
    is_closed = not has_argument and (yield from reader.accept("</tool_call>"))
    if not (has_argument or is_closed) or not calls.start(name):
        return

    arguments = TaggedArguments(reader, calls.settings.argument_types(name), calls.add_arguments)
    while has_argument:
        key: list[str] = []
        yield from reader.seek(_KEY_ENDINGS, key.append)
        yield from reader.accept("</arg_key>")
        yield from reader.skip_space()
        yield from reader.accept("<arg_value>")
        if not (yield from arguments.copy_argument("".join(key).strip(), _VALUE_ENDINGS, partial(_ends_value, reader))):
            return
        yield from reader.accept("</arg_value>")
        yield from reader.skip_space()
        has_argument = yield from reader.accept("<arg_key>")
        is_closed = not has_argument and (yield from reader.accept("</tool_call>"))
    if is_closed or not reader.cut_off:
        arguments.close()
        calls.end()


def _ends_value(reader: TextReader) -> Parsing[bool]:
    """Says whether the tag here ends a value, by what follows it. A reply's last value may lack its closing tag."""
    if (yield from reader.accept("</arg_value>")):
        yield from reader.skip_space()
        return (yield from reader.accept("<arg_key>", "</tool_call>")) or (yield from reader.at_end())
    yield from reader.accept("</tool_call>")
    yield from reader.skip_space()
    return (yield from reader.at_end()) and not reader.cut_off


def _write_arguments(gap: str, arguments: str) -> str:
    pairs = tagged_pairs(arguments)
    return "".join(f"<arg_key>{key}</arg_key>{gap}<arg_value>{value}</arg_value>{gap}" for key, value in pairs)


def _notation(gap: str, symbols: Symbols) -> TagNotation:
    return TagNotation(
        before_key=symbols.literal("<arg_key>"),
        before_value=symbols.literal(f"</arg_key>{gap}<arg_value>"),
        delimiter=symbols.delimiter("</arg_value>"),
        after_value=symbols.literal(gap),
        ambiguous="</arg_value>",
    )


GLM45 = CallFormat(
    family="glm45",
    template_pattern=r"<tool_call>[^<]*<arg_key>[^<]*</arg_key>\s+<arg_value>",
    parse=_parse,
    marker="<tool_call>",
    before_name="<tool_call>",
    before_arguments="\n",
    after_arguments="</tool_call>",
    separator="\n",
    marker_tokens=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    stop_tokens=("<|observation|>",),
    write_arguments=partial(_write_arguments, "\n"),
    notation=partial(_notation, "\n"),
)
GLM47 = replace(
    GLM45,
    template_pattern=r"<tool_call>[^<]*<arg_key>[^<]*</arg_key><arg_value>",
    before_arguments="",
    separator="",
    write_arguments=partial(_write_arguments, ""),
    notation=partial(_notation, ""),
)

FAMILY = FormatFamily(formats=(GLM45, GLM47), default=GLM47)
