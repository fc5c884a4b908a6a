"""Splits a streamed reply into its reasoning, its text and its tool calls, for any format."""

import itertools
import re
from dataclasses import replace
from functools import cache

from jaxserve.parsers.output import ReplyOutput
from jaxserve.parsers.reader import Markers, Parsing, TextReader
from jaxserve.parsers.reasoning import HARMONY, ReasoningFormat
from jaxserve.parsers.settings import ReplySettings
from jaxserve.parsers.tools import openai
from jaxserve.parsers.tools.call_format import CallWriter, ToolCallSettings

_MAX_DRAFTS = 8  # In reasoning that is never closed, so many markers are tried as the start of its calls.
_LINE_BREAKS = re.compile(r"\n*")

_markers = cache(Markers)  # There are few sets of markers, and each takes a while to compile.


class ReplyParser:
    """Parses one choice. What it finds is in `output`, as soon as it cannot turn out to be something else."""

    def __init__(self, settings: ReplySettings) -> None:
        self._settings = settings
        self._reader = TextReader()
        tools = settings.tools
        # A forced reply is ended by its grammar.
        max_calls = 1 if tools and not (tools.parallel or tools.forced) else None
        self.output = ReplyOutput(may_call=tools is not None, max_calls=max_calls)
        self.output.in_reasoning = settings.reasoning_state == "open"
        self._parsing = self._parse_reply()

    def push(self, text: str) -> None:
        self._reader.push(text)
        next(self._parsing, None)

    def end(self, *, cut_off: bool) -> None:
        """Ends the reply. It is cut off unless the model itself has ended it."""
        self._reader.end(cut_off=cut_off)
        next(self._parsing, None)
        self.output.end()

    def _parse_reply(self) -> Parsing[None]:
        settings = self._settings
        if settings.reasoning is HARMONY:
            yield from openai.parse_messages(self._reader, self.output, settings)
            return
        if settings.reasoning and settings.reasoning_state != "answering":
            yield from self._parse_reasoning(settings.reasoning)
        if settings.tools:
            yield from self._parse_text_and_calls(settings.tools)
        yield from self._reader.copy_rest(self.output.add_text)

    def _parse_reasoning(self, reasoning: ReasoningFormat) -> Parsing[None]:
        """Reads the reasoning, if the reply starts with any."""
        reader = self._reader
        output = self.output
        if self._settings.reasoning_state == "closed" and self._settings.constraint:
            return
        reader.mark()
        yield from reader.skip_space()
        if (yield from reader.accept(reasoning.start)):
            reader.since_mark()
            output.in_reasoning = True
        else:
            reader.rewind()
        if not output.in_reasoning:
            return

        tools = self._settings.tools
        if tools and tools.format.marker and not self._settings.needs_grammar:
            yield from reader.seek(_markers(reasoning.end, tools.format.marker), output.add_reasoning)
            yield from self._parse_calls_in_reasoning(reasoning, tools.format.marker)
        else:
            yield from reader.seek(_markers(reasoning.end), output.add_reasoning)
        if (yield from reader.accept(reasoning.end)):
            output.in_reasoning = False
            if not self._settings.has_exact_text:
                yield from reader.take_while(_LINE_BREAKS)
                while (yield from reader.accept(reasoning.end)):  # Small models often repeat the tag.
                    yield from reader.take_while(_LINE_BREAKS)
            if reasoning.answer_tags and not self._settings.needs_grammar:
                yield from self._parse_tagged_answer(*reasoning.answer_tags)

    def _parse_tagged_answer(self, start: str, end: str) -> Parsing[None]:
        if (yield from self._reader.accept(start)):
            yield from self._reader.seek(_markers(end), self.output.add_text)
            yield from self._reader.accept(end)

    def _parse_calls_in_reasoning(self, reasoning: ReasoningFormat, marker: str) -> Parsing[None]:
        """Reads the rest of the reasoning, from a call in it.

        A call there is a draft, and stays reasoning. But some models forget to close their reasoning before they call.
        So calls count if the model ends its reply with them, and until that is known, the text is held back.
        """
        held: list[str] = []
        is_closed = yield from self._reader.seek(_markers(reasoning.end), held.append)
        text = "".join(held)
        if not is_closed and not self._reader.cut_off:
            for match in itertools.islice(_markers(marker).whole.finditer(text), _MAX_DRAFTS):
                if self._has_only_calls(text[match.start() :]):
                    self._reader.push(text[match.start() :])  # They are read again, as the answer.
                    text = text[: match.start()]
                    break
        self.output.add_reasoning(text)

    def _has_only_calls(self, text: str) -> bool:
        assert self._settings.tools
        trial = ReplyParser(ReplySettings(tools=replace(self._settings.tools, parallel=True)))
        trial.push(text)
        trial.end(cut_off=False)
        return trial.output.num_calls > 0 and not trial.output.in_call and not trial.output.take_text()

    def _parse_text_and_calls(self, tools: ToolCallSettings) -> Parsing[None]:
        """Reads for as long as a call could come."""
        reader = self._reader
        call_format = tools.format
        if self._settings.constraint and not tools.forced:  # JSON may quote a marker, so only the start counts.
            starts_with_call = reader.accept(call_format.marker or call_format.optional_marker)
            if not (yield from reader.looking_at(starts_with_call)):
                return
        if not call_format.marker:
            yield from self._parse_calls(tools, "")

        # In a format with no marker, a grammar sees no call after text, so neither may the parser then.
        literals = [call_format.marker]
        if call_format.marker or not self._settings.needs_grammar:
            literals.append(call_format.optional_marker)
        if not any(literals):
            return
        markers = _markers(*filter(None, literals))
        while marker := (yield from reader.seek(markers, self.output.add_text)):
            yield from self._parse_calls(tools, marker)

    def _parse_calls(self, tools: ToolCallSettings, marker: str) -> Parsing[None]:
        """Reads the calls that start here. What turns out to be none is text, unless it is a call's cut-off start."""
        reader = self._reader
        calls = CallWriter(self.output, tools)
        assert tools.format.parse
        reader.mark()
        yield from tools.format.parse(reader, calls)
        if calls.started:
            return
        text = reader.since_mark()
        if marker and reader.cut_off and reader.starved:
            yield from reader.copy_rest(lambda _: None)
        else:
            self.output.add_text(text)
