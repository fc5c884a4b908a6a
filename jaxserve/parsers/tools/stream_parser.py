"""Splits a reply into its text and its calls, as it arrives."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from jaxserve.parsers.reader import Reader, Reading
from jaxserve.parsers.tools.grammar import Calling
from jaxserve.parsers.tools.registry import PYTHON_TAG
from jaxserve_client.replies import ToolCall, join_calls
from jaxserve_client.tools import NAME_CHARACTER

T = TypeVar("T")
Found = list[tuple[str, str] | None]  # Names and arguments. None for what turned out to be no call.


class CallParser:
    """A forced call goes out as it is made. Any other is held until it is whole, since it may turn out to be text."""

    def __init__(self, calling: Calling) -> None:
        self._calling, self._reader = calling, Reader()
        self._steps = self._forced() if calling.forced else self._free()
        self._texts: list[str] = []
        self._parts: list[ToolCall] = []
        self._sent = self._begun = self._whole = 0  # Characters that are dealt with, and calls.

    @property
    def called(self) -> bool:
        """Whether there are calls, and all of them are whole."""
        return 0 < self._whole == self._begun

    @property
    def has_enough(self) -> bool:
        """Whether it has the one call that is allowed. A grammar would end the reply by itself."""
        return self.called and not (self._calling.several or self._calling.forced)

    def push(self, text: str, *, last: bool = False) -> str:
        """Returns the text that is now known to be no part of a call."""
        self._reader.text += text
        self._reader.ended = last
        next(self._steps, None)
        known, self._texts = "".join(self._texts), []
        return known

    def take(self) -> list[ToolCall]:
        """What is new of the calls since the last time."""
        parts, self._parts = self._parts, []
        return join_calls(parts)

    def _begin(self, name: str, arguments: str) -> None:
        self._parts.append(ToolCall(self._calling.format.new_id(), name, arguments, self._begun))
        self._begun += 1

    def _forced(self) -> Reading[None]:
        """The grammar has fixed every character but those of the name and the arguments."""
        reader, form = self._reader, self._calling.format
        while (yield from reader.accept((form.separator if self._begun else form.opening) + form.before)):
            name = yield from reader.take(NAME_CHARACTER)
            if not (yield from reader.accept(form.between)):
                return
            self._begin(name, "")
            self._sent = reader.at
            self._whole += bool((yield from self._sending(reader.braces(), self._send_arguments)))
            yield from reader.accept(form.after)

    def _free(self) -> Reading[None]:
        reader, form = self._reader, self._calling.format
        may_call = yield from self._may_call()
        while may_call and (yield from self._sending(reader.seek(form.marker), self._send_text)):
            start = reader.at = reader.at + len(form.marker)
            if not self._keep((yield from _READERS[form.family](reader))):
                reader.at = start
            if self.has_enough:
                return
            if not form.marker:
                break
        yield from self._sending(reader.take("(?s:.)"), self._send_text)
        if not self._begun:
            self._texts.append(reader.text[self._sent :])

    def _may_call(self) -> Reading[bool]:
        """Goes to the first place where a call could stand."""
        reader, calling = self._reader, self._calling
        if calling.shaped:  # JSON may quote anything, so only the reply's start counts.
            marked = yield from reader.accept(calling.format.marker or PYTHON_TAG)
            reader.at = 0
            return marked
        yield from reader.skip_space()
        if calling.format.marker and (calling.thinking or (yield from reader.accept("<think>"))):
            yield from self._sending(reader.seek("</think>"), self._send_text)  # A model may draft a call there.
            yield from reader.accept("</think>")
        return True

    def _keep(self, found: Found) -> bool:
        """All of them, or none. A name that was not offered makes no call."""
        names = {tool.name for tool in self._calling.tools.values()}
        if not all(call and call[0] in names for call in found):
            return False
        for call in filter(None, found[: None if self._calling.several else 1]):
            self._begin(*call)
        self._whole, self._sent = self._begun, self._reader.at
        return True

    def _sending(self, reading: Reading[T], send: Callable[[], None]) -> Reading[T]:
        """Sends what has been read whenever the reading waits, and at its end."""
        while True:
            try:
                next(reading)
            except StopIteration as end:
                send()
                return end.value
            send()
            yield

    def _send_text(self) -> None:
        """Whitespace waits, because next to a call it is dropped."""
        self._texts.append(text := self._reader.text[self._sent : self._reader.at].rstrip())
        self._sent += len(text)

    def _send_arguments(self) -> None:
        if self._sent < self._reader.at:
            self._parts.append(ToolCall("", "", self._reader.text[self._sent : self._reader.at], self._begun - 1))
        self._sent = self._reader.at


def _hermes(reader: Reader) -> Reading[Found]:
    call = yield from _json_call(reader)
    return [call if call and ((yield from reader.accept("</tool_call>")) or (yield from reader.at_end())) else None]


def _mistral(reader: Reader) -> Reading[Found]:
    yield from reader.skip_space()
    if (yield from reader.accept("[")):
        found = [(yield from _json_call(reader))]
        while found[-1] and (yield from reader.accept(",")):
            found.append((yield from _json_call(reader)))
        return found if found[-1] and (yield from reader.accept("]")) else [None]
    name = yield from reader.take(NAME_CHARACTER)
    if (yield from reader.accept("[CALL_ID]")):
        yield from reader.take(r"\w")
    yield from reader.accept("[ARGS]")
    arguments = yield from reader.braces()
    return [(name, arguments) if arguments and _members(arguments) else None]


def _llama(reader: Reader) -> Reading[Found]:
    """Nothing marks these, so they count only if they are the whole reply, and have their arguments."""
    found: Found = []
    yield from reader.skip_space()
    yield from reader.accept(PYTHON_TAG)
    while not found or (found[-1] and not (yield from reader.at_end())):
        found.append((yield from _json_call(reader, default=None)))
        if found[-1]:
            yield from reader.take(r"[\s;]")
    return found


def _json_call(reader: Reader, default: str | None = "{}") -> Reading[tuple[str, str] | None]:
    """The arguments stay as the model wrote them."""
    yield from reader.skip_space()
    if not (text := (yield from reader.braces())) or not (members := _members(text)):
        return None
    given = members.arguments or members.parameters
    arguments = bytes(given).decode() if given else default
    if not (isinstance(members.name, str) and arguments and arguments.startswith("{")):
        return None
    yield from reader.skip_space()
    return members.name, arguments


class _Members(msgspec.Struct):
    name: Any = None
    arguments: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    parameters: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


def _members(text: str) -> _Members | None:
    try:
        return msgspec.json.decode(text, type=_Members)
    except (ValueError, RecursionError):
        return None


_READERS = {"hermes": _hermes, "mistral": _mistral, "llama3_json": _llama}
