"""Collects what the parsers find in one reply: its reasoning, its text and its tool calls."""

from typing import NamedTuple

from jaxserve_client.replies import ToolCall


class _TrimmedText:
    """Streamed text that holds back its trailing padding until more follows."""

    def __init__(self, padding: str) -> None:
        self._padding = padding
        self.pieces: list[str] = []
        self.held: list[str] = []
        self.started = False

    def add(self, text: str) -> None:
        trimmed = text.rstrip(self._padding)
        if trimmed:
            self.release()
            self.pieces.append(trimmed)
            self.started = True
        if len(trimmed) < len(text):
            self.held.append(text[len(trimmed) :])

    def release(self) -> None:
        if self.held:
            self.pieces += self.held
            self.held = []

    def take(self) -> str:
        text = "".join(self.pieces)
        self.pieces = []
        return text


class _CallPart(NamedTuple):
    id: str
    name: str
    arguments: list[str]
    position: int


class ReplyOutput:
    """The new parts of a reply. It drops line breaks around reasoning, and whitespace that only calls follow."""

    def __init__(self, *, may_call: bool, max_calls: int | None = None) -> None:
        self._reasoning = _TrimmedText("\n")
        self._text = _TrimmedText(" \t\r\n" if may_call else "")
        self._call_parts: list[_CallPart] = []
        self._max_calls = max_calls
        self.in_reasoning = False
        self.reasoning_length = 0  # In characters, with the line breaks that are dropped.
        self.in_call = False
        self.num_calls = 0
        self.is_full = False  # The reply has all the calls that it may have, and anything more is dropped.

    def add_reasoning(self, text: str) -> None:
        self.reasoning_length += len(text)
        self._reasoning.add(text if self._reasoning.started else text.lstrip("\n"))

    def add_text(self, text: str) -> None:
        if not self.is_full:
            self._text.add(text)

    def separate_reasoning(self) -> None:
        """Puts a line break between the reasoning so far and any more."""
        if self._reasoning.started:
            self._reasoning.add("\n")

    def separate_text(self) -> None:
        if self._text.started:
            self.add_text("\n")

    def start_call(self, call_id: str, name: str) -> None:
        if self.is_full:
            return
        if not self._text.started:
            self._text.held = []
        self._call_parts.append(_CallPart(call_id, name, [], self.num_calls))
        self.num_calls += 1
        self.in_call = True

    def add_arguments(self, text: str) -> None:
        if self.is_full:
            return
        if not self._call_parts:
            self._call_parts.append(_CallPart("", "", [], self.num_calls - 1))
        self._call_parts[-1].arguments.append(text)

    def end_call(self) -> None:
        self.in_call = False
        self.is_full = self.num_calls == self._max_calls

    def end(self) -> None:
        if not self.num_calls:  # A reply with no call keeps its trailing whitespace.
            self._text.release()

    def take_reasoning(self) -> str:
        return self._reasoning.take()

    def take_text(self) -> str:
        return self._text.take()

    def take_calls(self) -> list[ToolCall]:
        parts = self._call_parts
        self._call_parts = []
        return [ToolCall(part.id, part.name, "".join(part.arguments), part.position) for part in parts]
