"""What a caller asks for, checked as far as it can be without a model. The server's doors build these same objects."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxserve_client import checks
from jaxserve_client.checks import invalid, refuse
from jaxserve_client.keywords import (
    BEAM_SEARCH_DEFAULTS,
    PROMPT_KEYWORDS,
    SAMPLING_KEYWORDS,
    PromptOptions,
    SamplingParams,
    pick,
)
from jaxserve_client.replies import ToolCall
from jaxserve_client.structures import STRUCTURE_KEYWORDS, Structure, checked_structure
from jaxserve_client.tools import CHOICE_KEYWORDS, ToolChoice, checked_calls, checked_choice

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

REQUEST_KEYWORDS = [*SAMPLING_KEYWORDS, *PROMPT_KEYWORDS, *STRUCTURE_KEYWORDS, *CHOICE_KEYWORDS, "model", "request_id"]

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# For each type of content part, the key that holds its text.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal", "thinking": "thinking"}


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    name: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    reasoning: str = ""


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]


CheckedPrompt = str | list[int] | Chat


@dataclass(frozen=True)
class Request:
    prompts: Sequence[CheckedPrompt]  # Only HTTP has room for more than one.
    sampling: SamplingParams
    options: PromptOptions
    model: str | None = None
    request_id: str | None = None
    echo: bool = False  # The prompt is given back, so a reply of no tokens is of use.
    resume: Sequence[Sequence[int]] = ()  # For each choice, the tokens that the client has already. Only gRPC has it.
    structure: Structure | None = None
    tool_choice: ToolChoice = field(default_factory=ToolChoice)

    def __post_init__(self) -> None:
        self.tool_choice.check(self.options.tools)
        if self.resume and (self.sampling.best_of or 0) > self.sampling.n:
            raise invalid("resume", "cannot be used with best_of; send the request again with the same seed")
        if len(self.resume) > self.sampling.n:
            raise invalid("resume", f"has {len(self.resume)} choices, but n is {self.sampling.n}")


def checked_request(prompts: Sequence[CheckedPrompt], keywords: Mapping[str, Any], *, echo: bool = False) -> Request:
    _check_names(keywords, REQUEST_KEYWORDS)
    for name, default in BEAM_SEARCH_DEFAULTS.items():
        if keywords.get(name) not in (None, default):
            raise refuse(name, f"{str(default).lower()}, since there is no beam search", keywords[name])
    model, request_id = keywords.get("model"), keywords.get("request_id")
    return Request(
        prompts,
        pick(SamplingParams, keywords),
        pick(PromptOptions, keywords),
        None if model is None else checks.text("model", model),
        None if request_id is None else checks.identifier("request_id", request_id),
        echo,
        structure=checked_structure(keywords),
        tool_choice=checked_choice(keywords),
    )


def checked_options(keywords: Mapping[str, Any]) -> PromptOptions:
    _check_names(keywords, PROMPT_KEYWORDS)
    return pick(PromptOptions, keywords)


def _check_names(keywords: Mapping[str, Any], known: list[str]) -> None:
    for name in keywords.keys() - known:
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
        hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"
        raise invalid(name, f"is not a supported keyword; {hint}")


def checked_timeout(timeout: float | None) -> float | None:
    return None if timeout is None else float(checks.real(0, 1e9, "a number of seconds")("timeout", timeout))


def checked_prompt(prompt: Prompt) -> CheckedPrompt:
    if isinstance(prompt, str):
        return checks.text("prompt", prompt)
    items = checks.items("prompt", prompt, "a string, a list of token ids or a list of chat messages")
    if not items:
        raise invalid("prompt", "is empty")
    if isinstance(items[0], str | list):
        raise invalid("prompt", "is a list of prompts, but a call takes one; calls made at the same time share a batch")
    return checked_chat(items) if isinstance(items[0], Mapping) else checks.token_ids("prompt", items)


def checked_chat(messages: Any) -> Chat:
    if not (items := checks.items("messages", messages, "a list of messages")):
        raise invalid("messages", "is empty")
    return Chat([_message(f"messages[{index}]", item) for index, item in enumerate(items)])


def _message(name: str, given: Any) -> Message:
    if not isinstance(given, Mapping):
        raise refuse(name, "an object with role and content", given)
    # A reply that a client sends back carries more keys, such as `id` or `annotations`. Only these would be missed.
    for key in ("function_call", "audio"):
        if given.get(key):
            raise invalid(name, f"has {key}, which is not supported")
    if not given.get("role"):
        raise invalid(name, "has no role")
    role = checks.text(f"{name}.role", given["role"])
    calls = checked_calls(f"{name}.tool_calls", given.get("tool_calls") or ())
    if calls and role != "assistant":
        raise invalid(name, "has tool_calls, which only the role assistant may have")

    def optional_text(key: str) -> str:
        return checks.text(f"{name}.{key}", given.get(key) or "")

    texts, thoughts = _content(f"{name}.content", given.get("content"), role)
    if refusal := optional_text("refusal"):
        texts.append(refusal)
    reasoning = ""
    if role == "assistant":  # Some clients send the same reasoning under several names.
        keys = [key for key in _REASONING_KEYS if isinstance(given.get(key), str)]
        reasoning = next(filter(None, map(optional_text, keys)), "\n".join(thoughts))
    return Message(role, "\n".join(texts), optional_text("name"), calls, optional_text("tool_call_id"), reasoning)


def _content(name: str, given: Any, role: str) -> tuple[list[str], list[str]]:
    """Returns the texts of a message's content, and apart from them an assistant's reasoning."""
    if given in (None, "") and role in ("assistant", "tool"):
        return [], []
    if isinstance(given, str):
        return [checks.text(name, given)], []
    texts: list[str] = []
    thoughts: list[str] = []
    for index, part in enumerate(checks.items(name, given, "a string or a list of text parts")):
        where = f"{name}[{index}]"
        if isinstance(part, str):
            texts.append(checks.text(where, part))
            continue
        kind = part.get("type") if isinstance(part, Mapping) else None
        if not isinstance(kind, str) or kind not in _TEXT_KEYS:
            raise refuse(where, 'a text part, {"type": "text", "text": ...}', part)
        text = part.get(_TEXT_KEYS[kind])
        if kind == "thinking" and isinstance(text, list):  # Mistral's API puts text parts within it.
            text = "\n".join(
                checks.text(where, each.get("text") if isinstance(each, Mapping) else each) for each in text
            )
        text = checks.text(f"{where}.{_TEXT_KEYS[kind]}", text)
        (thoughts if kind == "thinking" and role == "assistant" else texts).append(text)
    return texts, thoughts
