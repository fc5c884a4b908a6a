"""Knows how models mark their reasoning, and tells from a chat template and a prompt what a reply will start with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from jaxserve_client.requests import Message

# What a prompt says of the reply's reasoning: the model may start some, the prompt has opened it, the prompt has closed
# it, or the reply continues an answer.
ReasoningState = Literal["possible", "open", "closed", "answering"]

_TAIL_TOKENS = 40  # These are enough for any tag, a byte at a time, and the whitespace after it.


@dataclass(frozen=True)
class ReasoningFormat:
    """The tags around the reasoning with which a reply may start."""

    start: str
    end: str
    marker_tokens: tuple[str, ...]  # The parts of those that a tokenizer may have as special tokens.
    answer_tags: tuple[str, str] | None = None  # The answer after the reasoning stands between these.
    # If its template passes any `reasoning_effort` on, these are the ones that the model knows.
    efforts: tuple[str, ...] = ()


THINK = ReasoningFormat("<think>", "</think>", ("<think>", "</think>"))
GRANITE = replace(THINK, answer_tags=("<response>", "</response>"))
MISTRAL = ReasoningFormat("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]"))
GEMMA4 = ReasoningFormat("<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"))
# A reply in this format is a series of messages, which `tools/openai.py` reads.
HARMONY = ReasoningFormat(
    start="<|channel|>analysis<|message|>",
    end="<|end|>",
    marker_tokens=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    efforts=("low", "medium", "high"),
)

# By the value of --reasoning-parser, in the order in which a template is searched for them.
FORMATS = {"openai_gptoss": HARMONY, "gemma4": GEMMA4, "mistral": MISTRAL, "granite": GRANITE, "qwen3": THINK}


def detect_format(template_source: str, reasoning_parser: str | None) -> ReasoningFormat | None:
    if reasoning_parser is not None:
        return FORMATS.get(reasoning_parser)
    for reasoning_format in FORMATS.values():
        if all(tag in template_source for tag in (reasoning_format.start, *(reasoning_format.answer_tags or ()))):
            return reasoning_format
    if THINK.end in template_source:  # Some templates only take the reasoning out of earlier replies.
        return THINK
    return None


def state_after(
    prompt: Sequence[int], continued: Message | None, reasoning_format: ReasoningFormat, pieces: Mapping[int, bytes]
) -> ReasoningState:
    """Returns the state in which a prompt leaves the reply. `continued` is the message that the reply continues."""
    if continued is not None and continued.content.strip():
        text = continued.content.lstrip()
        is_open = text.startswith(reasoning_format.start) and reasoning_format.end not in text
        return "open" if is_open else "answering"
    if reasoning_format is HARMONY:
        return "possible" if continued is None else "answering"
    tail = b"".join(pieces.get(token, b"") for token in prompt[-_TAIL_TOKENS:]).rstrip()
    if tail.endswith(reasoning_format.start.encode()):
        return "open"
    if tail.endswith(reasoning_format.end.encode()):
        return "closed"
    return "possible"
