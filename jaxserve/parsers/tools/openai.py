"""Describes and parses Harmony, the format of gpt-oss, in which reasoning, text and calls are each a message.

A message is `<|start|>assistant HEADER<|message|>BODY<|end|>`, and the prompt holds the first one's start. The header
names a channel, and for a call, a recipient.
"""

import re
from functools import partial

from jaxserve.parsers.output import ReplyOutput
from jaxserve.parsers.reader import Emit, Markers, Parsing, TextReader
from jaxserve.parsers.reasoning import HARMONY
from jaxserve.parsers.settings import ReplySettings
from jaxserve.parsers.symbols import Symbols
from jaxserve.parsers.tools.call_format import CallFormat, CallWriter, FormatFamily
from jaxserve.parsers.tools.json_text import copy_value
from jaxserve_client.tools import NAME_CHARACTER

_HEADER_STARTS = ("<|channel|>", "<|start|>", "<|constrain|>", "<|message|>", "to=")
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER_ENDINGS = Markers("<|message|>", "<|end|>")
_BODY_ENDINGS = Markers(*_ENDS)
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = re.compile(rf"\bto=(?!assistant\b)(?:functions\.)?({NAME_CHARACTER}+)")


def parse_messages(reader: TextReader, output: ReplyOutput, settings: ReplySettings) -> Parsing[None]:
    """Reads a whole reply."""
    is_bare_text = settings.reasoning_state == "answering" or not (yield from reader.looking_at(_starts_header(reader)))
    if is_bare_text:
        yield from _copy_body(reader, output.add_text)
    while not (yield from reader.at_end()):
        pieces: list[str] = []
        ending = yield from reader.seek(_HEADER_ENDINGS, pieces.append)
        header = "".join(pieces)
        yield from reader.accept(ending)
        if ending == "<|message|>":
            yield from _parse_body(reader, output, settings, header)
        elif not ending and not reader.cut_off:  # The model left out `<|message|>`, so this may hold its answer.
            output.add_text(_CHANNEL.split(header)[-1].removeprefix("<|start|>assistant").strip())


def _parse_body(reader: TextReader, output: ReplyOutput, settings: ReplySettings, header: str) -> Parsing[None]:
    recipient = _RECIPIENT.search(header)
    if recipient and settings.tools:
        calls = CallWriter(output, settings.tools)
        if calls.start(recipient[1]):
            yield from _parse_arguments(reader, calls)
            return
    if _CHANNEL.findall(header)[-1:] == ["analysis"]:
        output.separate_reasoning()
        output.in_reasoning = True
        yield from _copy_body(reader, output.add_reasoning)
        output.in_reasoning = False
    elif settings.constraint:  # No message follows such an answer, which may quote any marker.
        yield from reader.copy_rest(output.add_text)
    else:
        output.separate_text()
        yield from _copy_body(reader, output.add_text)


def _parse_arguments(reader: TextReader, calls: CallWriter) -> Parsing[None]:
    yield from reader.skip_space()
    first = yield from reader.peek()
    if first == "{":
        is_complete = yield from copy_value(reader, calls.add_arguments)
        yield from reader.skip_space()
        if is_complete:
            calls.end()
    elif not first and not reader.cut_off:
        calls.add_arguments("{}")
    yield from _copy_body(reader, calls.add_arguments)


def _starts_header(reader: TextReader) -> Parsing[bool]:
    yield from reader.skip_space()
    return (yield from reader.accept(*_HEADER_STARTS))


def _copy_body(reader: TextReader, emit: Emit) -> Parsing[None]:
    yield from reader.seek_ending(_BODY_ENDINGS, partial(_ends_body, reader), emit)
    yield from reader.accept(*_ENDS)


def _ends_body(reader: TextReader) -> Parsing[bool]:
    yield from reader.accept(*_ENDS)
    return (yield from _starts_header(reader)) or reader.starved


def start_rule(settings: ReplySettings, symbols: Symbols, answer: str) -> str:
    """Returns the body of the grammar's start rule. The rules `part_N` are the arguments of the tools, in order."""
    if settings.reasoning_state == "answering":
        return answer
    literal = symbols.literal
    next_message = f"{symbols.text_through('<|end|>')} {literal('<|start|>assistant')}"
    channel = literal("<|channel|>")
    body = literal("<|message|>")
    json_body = f'(" "? {literal("<|constrain|>")} "json" | " json")? {body}'

    endings = []
    tools = settings.tools
    if not (tools and tools.forced):
        endings.append(f'{channel} "final" {json_body} {answer}')
    if tools:
        calls = []
        for index, tool in enumerate(tools.tools.values()):
            recipient = literal(f" to=functions.{tool.name}")
            header = f'({recipient} {channel} "commentary" | {channel} "commentary" {recipient})'
            calls.append(f"{header} {json_body} part_{index}")
        preamble = ""
        if not (tools.forced or settings.constraint):
            preamble = f'({channel} "commentary" {body} {next_message})?'
        endings.append(f"{preamble} ({' | '.join(calls)})")
    return f'({channel} "analysis" {body} {next_message})? ({" | ".join(endings)})'


OPENAI = CallFormat(
    family="openai",
    template_pattern=r"to=functions\.[^<]*<\|channel\|>|<\|channel\|>commentary to=",
    parse=None,
    marker="",
    before_name=" to=functions.",
    before_arguments="<|channel|>commentary json<|message|>",
    after_arguments="",
    separator="",
    marker_tokens=HARMONY.marker_tokens,
    stop_tokens=("<|call|>", "<|return|>"),
    parallel_calls=False,
)

FAMILY = FormatFamily(formats=(OPENAI,), default=OPENAI)
