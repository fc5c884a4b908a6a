"""How each family of models writes a call."""

import hashlib
import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace

from jaxserve_client.replies import ToolCall


@dataclass(frozen=True)
class CallFormat:
    """Calls are opening + call + separator + call + closing, and a call is before + name + between + JSON + after."""

    family: str  # As --tool-call-parser names it.
    marker: str  # What the first call starts with, and text does not. With none, calls are the whole reply.
    before: str
    between: str
    after: str
    separator: str
    opening: str = ""
    closing: str = ""
    several: bool = True  # Whether its templates take a turn with more than one call.

    def write(self, calls: Iterable[ToolCall]) -> str:
        each = (f"{self.before}{call.name}{self.between}{call.arguments}{self.after}" for call in calls)
        return self.opening + self.separator.join(each) + self.closing

    def new_id(self) -> str:
        return self.fitted_id(f"call_{uuid.uuid4().hex}")

    def fitted_id(self, given: str) -> str:
        """Mistral's templates refuse any but nine letters or digits."""
        fits = self.family != "mistral" or re.fullmatch("[a-zA-Z0-9]{9}", given)
        return given if fits else hashlib.sha256(given.encode()).hexdigest()[:9]


HERMES = CallFormat("hermes", "<tool_call>", '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", "\n")
LLAMA = CallFormat("llama3_json", "", '{"name": "', '", "parameters": ', "}", "; ", several=False)
MISTRAL = CallFormat("mistral", "[TOOL_CALLS]", '{"name": "', '", "arguments": ', "}", ", ", "[TOOL_CALLS][", "]")
MISTRAL_SPACED = replace(MISTRAL, opening="[TOOL_CALLS] [")
MISTRAL_BY_NAME = CallFormat("mistral", "[TOOL_CALLS]", "[TOOL_CALLS]", "[ARGS]", "", "")
MISTRAL_WITH_ID = replace(MISTRAL_BY_NAME, between="[CALL_ID]a1b2c3d4e[ARGS]")  # The client gets an id of ours.

MARKS = ("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")  # Some are special tokens.
PYTHON_TAG = "<|python_tag|>"  # Llama may put it before its calls.

_SIGNS = {
    r"\[CALL_ID\]": MISTRAL_WITH_ID,
    r"\[ARGS\]": MISTRAL_BY_NAME,
    r"\[TOOL_CALLS\] \[": MISTRAL_SPACED,
    r"\[TOOL_CALLS\]": MISTRAL,
    r"<tool_call>(?:\s|\\n)*\{": HERMES,
    r'\{"name": "[^"]*", "parameters"': LLAMA,
}


def recognise(sample: str, family: str | None) -> CallFormat | None:
    """`sample` is a call as a template writes it. A family that is given decides, and the sample picks within it."""
    found = (each for sign, each in _SIGNS.items() if re.search(sign, sample) and family in (None, each.family))
    return next(found, next((each for each in (HERMES, LLAMA, MISTRAL) if each.family == family), None))
