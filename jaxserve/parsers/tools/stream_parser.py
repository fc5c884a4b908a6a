"""Splits a streamed reply into its text and its tool calls, for any format."""

from collections.abc import Callable
from typing import TypeVar

from jaxserve.parsers import reasoning
from jaxserve.parsers.reader import Parsing, TextReader
from jaxserve.parsers.tools.call_format import ParsedCall, ToolCallSettings
from jaxserve.parsers.tools.registry import MARKER_TOKENS
from jaxserve_client.replies import ToolCall, join_calls
from jaxserve_client.tools import NAME_CHARACTER

T = TypeVar("T")


class ToolCallParser:
    """Parses one choice.

    A forced call is streamed as it is generated. Any other is held until it is complete, since it may turn out to be
    ordinary text.
    """

    def __init__(self, settings: ToolCallSettings) -> None:
        self._settings = settings
        self._format = settings.format
        self._reader = TextReader()
        self._parsing = self._parse_forced() if settings.forced else self._parse_auto()
        self._new_text: list[str] = []
        self._new_deltas: list[ToolCall] = []
        self._emitted_up_to = 0  # The reader's text before this position has been emitted or dropped.
        self._num_started = 0
        self._num_complete = 0

    @property
    def marker_tokens(self) -> list[str]:
        """The special tokens that this parser must see, so the detokenizer may not skip them."""
        if self._settings.structured_output and self._format.optional_marker:
            return [*MARKER_TOKENS, self._format.optional_marker]
        return MARKER_TOKENS

    @property
    def has_complete_calls(self) -> bool:
        """Whether there are calls, and all of them are complete."""
        return 0 < self._num_complete == self._num_started

    @property
    def reached_call_limit(self) -> bool:
        """Whether the reply has the one call that it may have. A forced reply is ended by its grammar instead."""
        return self.has_complete_calls and not (self._settings.parallel or self._settings.forced)

    def push(self, text: str, *, last: bool = False) -> str:
        """Adds more of the reply, and returns the text that is now known not to be part of a call."""
        self._reader.text += text
        self._reader.ended = last
        next(self._parsing, None)
        new_text = "".join(self._new_text)
        self._new_text = []
        return new_text

    def take(self) -> list[ToolCall]:
        """Returns the parts of tool calls that are new since the last time."""
        deltas = self._new_deltas
        self._new_deltas = []
        return join_calls(deltas)

    def _parse_forced(self) -> Parsing[None]:
        """Parses a reply whose grammar has fixed every character, but for the names and the arguments."""
        reader = self._reader
        call_format = self._format
        prefix = call_format.opening
        while (yield from reader.accept(prefix + call_format.before_name)):
            name = yield from reader.take_while(NAME_CHARACTER)
            if not (yield from reader.accept(call_format.before_arguments)):
                return
            self._start_call(name, "")
            self._emitted_up_to = reader.position
            arguments = yield from self._emitting(reader.take_json_object(), self._emit_arguments)
            if arguments:
                self._num_complete += 1
            yield from reader.accept(call_format.after_arguments)
            prefix = call_format.separator

    def _parse_auto(self) -> Parsing[None]:
        """Parses a reply that may have text, calls or both."""
        reader = self._reader
        marker = self._format.marker
        may_call = yield from self._skip_to_possible_call()
        while may_call:
            found_marker = yield from self._emitting(reader.seek(marker), self._emit_text)
            if not found_marker:
                break
            reader.position += len(marker)
            after_marker = reader.position
            calls = yield from self._format.parse(reader)
            if calls and self._were_all_offered(calls):
                self._emit_calls(calls)
            else:
                reader.position = after_marker
            if self.reached_call_limit:
                return
            may_call = bool(marker)  # With no marker, calls can stand only at the start of the reply.

        yield from self._emitting(reader.take_while("(?s:.)"), self._emit_text)
        if not self._num_started:  # A reply with no call keeps its trailing whitespace.
            self._new_text.append(reader.text[self._emitted_up_to :])

    def _skip_to_possible_call(self) -> Parsing[bool]:
        """Moves to the first place where a call could start. Returns False if the reply can have none."""
        reader = self._reader
        if self._settings.structured_output:  # JSON may quote a marker, so only the start of the reply counts.
            starts_with_marker = yield from reader.accept(self._format.marker or self._format.optional_marker)
            reader.position = 0
            return starts_with_marker

        yield from reader.skip_space()
        if not self._format.marker:
            return True
        in_reasoning = self._settings.starts_in_reasoning
        if not in_reasoning:
            in_reasoning = yield from reader.accept(reasoning.START_TAG)
        if in_reasoning:  # A model may draft a call while it reasons, and that stays text.
            yield from self._emitting(reader.seek(reasoning.END_TAG), self._emit_text)
            yield from reader.accept(reasoning.END_TAG)
        return True

    def _were_all_offered(self, calls: list[ParsedCall]) -> bool:
        offered_names = {tool.name for tool in self._settings.tools.values()}
        return all(call.name in offered_names for call in calls)

    def _emitting(self, parsing: Parsing[T], emit: Callable[[], None]) -> Parsing[T]:
        """Runs `parsing`, and calls `emit` each time it waits for more text, and at its end."""
        while True:
            try:
                next(parsing)
            except StopIteration as end:
                emit()
                return end.value
            emit()
            yield

    def _emit_text(self) -> None:
        """Emits what has been read as text. Trailing whitespace is held back, because next to a call it is dropped."""
        text = self._reader.text[self._emitted_up_to : self._reader.position].rstrip()
        self._new_text.append(text)
        self._emitted_up_to += len(text)

    def _emit_arguments(self) -> None:
        """Emits what has been read as more of the current call's arguments."""
        arguments = self._reader.text[self._emitted_up_to : self._reader.position]
        if arguments:
            self._new_deltas.append(ToolCall("", "", arguments, self._num_started - 1))
        self._emitted_up_to = self._reader.position

    def _emit_calls(self, calls: list[ParsedCall]) -> None:
        if not self._settings.parallel:
            calls = calls[:1]
        for call in calls:
            self._start_call(call.name, call.arguments)
        self._num_complete = self._num_started
        self._emitted_up_to = self._reader.position

    def _start_call(self, name: str, arguments: str) -> None:
        self._new_deltas.append(ToolCall(self._format.new_id(), name, arguments, self._num_started))
        self._num_started += 1
