"""Defines the types that describe a format of tool calls, and the calls that one request allows."""

import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from jaxserve.parsers.reader import Parsing, TextReader
from jaxserve_client.replies import ToolCall
from jaxserve_client.tools import Tool


class ParsedCall(NamedTuple):
    """A tool call that was read from a reply."""

    name: str
    arguments: str  # JSON, exactly as the model wrote it.


@dataclass(frozen=True)
class CallFormat:
    """How a model writes tool calls.

    One call is `before_name + NAME + before_arguments + ARGUMENTS + after_arguments`, and a reply's calls are
    `opening + CALL + separator + CALL + ... + closing`.
    """

    family: str  # The value of --tool-call-parser, which is also the name of the family's module.
    template_pattern: str  # A regex that finds this format in a call that a chat template has written.
    # This reads what follows the marker. It returns the calls there, or None if the text turns out not to be calls.
    parse: Callable[[TextReader], Parsing[list[ParsedCall] | None]]
    marker: str  # Calls start with this, and text does not. If it is empty, calls are the whole reply.
    before_name: str
    before_arguments: str
    after_arguments: str
    separator: str
    opening: str = ""
    closing: str = ""
    optional_marker: str = ""  # A special token that a format with no marker may put before its calls.
    parallel_calls: bool = True  # Whether its chat templates accept a message with more than one call.
    convert_id: Callable[[str], str] = str  # This turns any call id into one that its chat templates accept.

    def write(self, calls: Iterable[ToolCall]) -> str:
        """Returns the calls as a model would write them."""
        texts = [
            self.before_name + call.name + self.before_arguments + call.arguments + self.after_arguments
            for call in calls
        ]
        return self.opening + self.separator.join(texts) + self.closing

    def new_id(self) -> str:
        return self.convert_id(f"call_{uuid.uuid4().hex}")


@dataclass(frozen=True)
class FormatFamily:
    """The formats that one value of --tool-call-parser stands for."""

    formats: tuple[CallFormat, ...]  # In the order in which their patterns are tried.
    default: CallFormat  # For a server that names this family, with a template that matches none of its patterns.
    marker_tokens: tuple[str, ...] = ()  # The parts of a call that a tokenizer may have as special tokens.
    priority: int = 0  # If a template matches several families, the highest wins.


@dataclass(frozen=True)
class ToolCallSettings:
    """The tool calls that one request's reply may or must make."""

    format: CallFormat
    tools: Mapping[int, Tool]  # By their index in the request.
    forced: bool  # `tool_choice` is "required" or names a tool.
    parallel: bool  # The reply may have more than one call.
    structured_output: bool = False  # The reply is either calls or JSON of the requested shape.
    starts_in_reasoning: bool = False  # The prompt has opened a reasoning block.
