"""Defines the types that describe a format of tool calls, and the calls that one request allows."""

import json
import re
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from jaxserve.grammars.notations.json_types import ArgumentTypes
from jaxserve.grammars.spec import Notation
from jaxserve.parsers.output import ReplyOutput
from jaxserve.parsers.reader import Parsing, TextReader
from jaxserve.parsers.symbols import Symbols
from jaxserve_client.replies import ToolCall
from jaxserve_client.tools import NAME_CHARACTER, NAME_PATTERN, Tool

NAME_RUN = re.compile(NAME_CHARACTER + "*")


@dataclass(frozen=True)
class CallFormat:
    """How a model writes tool calls.

    One call is `before_name + NAME + before_arguments + ARGUMENTS + after_arguments`, and a reply's calls are
    `opening + CALL + separator + CALL + ... + closing`.
    """

    family: str  # The value of --tool-call-parser, which is also the name of the family's module.
    template_pattern: str  # A regex that finds this format in a call that a chat template has written.
    # This reads from the start of a marker, and always past it. If it starts no call, what it has read is text.
    # Harmony has none, since its calls are messages beside the text, and not within it.
    parse: Callable[[TextReader, "CallWriter"], Parsing[None]] | None
    marker: str  # Calls start with this, and text does not. If it is empty, calls may start the reply.
    before_name: str
    before_arguments: str
    after_arguments: str
    separator: str
    opening: str = ""
    closing: str = ""
    optional_marker: str = ""  # Calls may also start with this.
    marker_tokens: tuple[str, ...] = ()  # The parts of a call that a tokenizer may have as special tokens.
    stop_tokens: tuple[str, ...] = ()  # A model ends its calls with one of these, which not every config lists.
    # These two are for arguments that are not JSON: one writes JSON arguments, and one describes them for a grammar.
    write_arguments: Callable[[str], str] = str
    notation: Callable[[Symbols], Notation] | None = None
    parallel_calls: bool = True  # Whether its chat templates accept a message with more than one call.
    convert_id: Callable[[str], str] = str  # This turns any call id into one that its chat templates accept.
    # This finds the end of turn that its templates write between two messages of the assistant, which are one turn.
    extra_turn_end: re.Pattern[str] | None = None

    def write(self, calls: Iterable[ToolCall]) -> str:
        """Returns the calls as a model would write them."""
        texts = []
        for call in calls:
            arguments = self.write_arguments(call.arguments)
            texts.append(self.before_name + call.name + self.before_arguments + arguments + self.after_arguments)
        return self.opening + self.separator.join(texts) + self.closing


@dataclass(frozen=True)
class FormatFamily:
    """The formats that one value of --tool-call-parser stands for."""

    formats: tuple[CallFormat, ...]  # In the order in which their patterns are tried.
    default: CallFormat  # For a server that names this family, with a template that matches none of its patterns.


@dataclass(frozen=True)
class ToolCallSettings:
    """The tool calls that one request's reply may or must make."""

    format: CallFormat
    tools: Mapping[int, Tool]  # Those that may be called, by their index in the request.
    forced: bool = False  # `tool_choice` is "required" or names a tool.
    parallel: bool = True  # The reply may have more than one call.
    restricted: bool = False  # `tool_choice` has left out some of the request's tools.
    _argument_types: dict[str, ArgumentTypes] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def constrained(self) -> bool:
        """Whether the calls need a grammar."""
        return self.forced or self.restricted or any(tool.strict for tool in self.tools.values())

    def find(self, name: str) -> Tool | None:
        return next((tool for tool in self.tools.values() if tool.name == name), None)

    def argument_types(self, name: str) -> ArgumentTypes:
        """Returns the types of a tool's arguments. Those of a tool that was not offered may have any."""
        if name not in self._argument_types:
            tool = self.find(name)
            self._argument_types[name] = ArgumentTypes(json.loads(tool.schema) if tool else {})
        return self._argument_types[name]


class CallWriter:
    """Takes the calls that a format's parser finds."""

    def __init__(self, output: ReplyOutput, settings: ToolCallSettings) -> None:
        self.settings = settings
        self.started = False
        self.add_arguments = output.add_arguments  # It takes more of the current call's JSON.
        self.end = output.end_call
        self._output = output

    def start(self, name: str) -> bool:
        """Starts a call, unless no tool could have this name.

        The tool need not have been offered. An agent can answer such a call with an error, but text would end its run.
        """
        if not NAME_PATTERN.fullmatch(name):
            return False
        self._output.start_call(self.settings.format.convert_id(f"call_{uuid.uuid4().hex}"), name)
        self.started = True
        return True
