"""Checks a request as far as is possible without a model. The SDK and the server's APIs both use these checks."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxserve_client import checks
from jaxserve_client.checks import invalid, wrong_value
from jaxserve_client.keywords import (
    BEAM_SEARCH_DEFAULTS,
    PROMPT_KEYWORDS,
    SAMPLING_KEYWORDS,
    EmbeddingOptions,
    PromptOptions,
    SamplingParams,
    from_keywords,
)
from jaxserve_client.replies import ToolCall
from jaxserve_client.structured_outputs import CONSTRAINT_KEYWORDS, OutputConstraint, checked_constraint
from jaxserve_client.tools import TOOL_CHOICE_KEYWORDS, ToolChoice, checked_tool_calls, checked_tool_choice

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

REQUEST_KEYWORDS = [
    *SAMPLING_KEYWORDS,
    *PROMPT_KEYWORDS,
    *CONSTRAINT_KEYWORDS,
    *TOOL_CHOICE_KEYWORDS,
    "model",
    "request_id",
]

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MEDIA_TYPES = ("image", "image_url", "audio_url", "input_audio", "video_url", "file")
# For each type of content part, this gives the key that holds its text.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal", "thinking": "thinking"}


@dataclass(frozen=True)
class Message:
    """One message of a chat, with its content parts joined into one text."""

    role: str
    content: str
    name: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    reasoning: str = ""


@dataclass(frozen=True)
class Chat:
    """A prompt that the chat template has yet to render."""

    messages: Sequence[Message]


CheckedPrompt = str | list[int] | Chat


@dataclass(frozen=True)
class CheckedRequest:
    """A request in the one form that every API hands to the front end."""

    prompts: Sequence[CheckedPrompt]  # There are several in a list, and may be for /v1/completions or embeddings.
    sampling: SamplingParams
    options: PromptOptions
    model: str | None = None
    request_id: str | None = None
    echo: bool = False  # The reply repeats the prompt, so max_tokens may be 0.
    resume: Sequence[Sequence[int]] = ()  # For each choice, the tokens that a gRPC client has already received.
    constraint: OutputConstraint | None = None
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    # These two are for the Responses and Messages APIs, whose own servers show the model a JSON schema.
    shows_schema: bool = False
    prompt_field: str = ""  # The prompt's name in errors, if that is not `prompt` or `messages`.
    traceparent: str | None = None  # Only Python's calls have it here. It travels as a header.
    embedding: EmbeddingOptions | None = None  # With this, each prompt gets a vector and no text.

    def __post_init__(self) -> None:
        self.tool_choice.check(self.options.tools)
        if self.resume and self.sampling.ranks_choices:
            raise invalid("resume", "cannot be used with best_of; send the request again with the same seed")
        if len(self.resume) > self.sampling.n:
            raise invalid("resume", f"has {len(self.resume)} choices, but n is {self.sampling.n}")

    @property
    def headers(self) -> dict[str, str]:
        return {"traceparent": self.traceparent} if self.traceparent else {}


def checked_request(
    prompts: Sequence[CheckedPrompt], keywords: Mapping[str, Any], *, echo: bool = False
) -> CheckedRequest:
    refuse_unknown_keywords(keywords, [*REQUEST_KEYWORDS, "traceparent"])
    for name, default in BEAM_SEARCH_DEFAULTS.items():
        if keywords.get(name) not in (None, default):
            raise wrong_value(name, f"{str(default).lower()}, since there is no beam search", keywords[name])
    model = keywords.get("model")
    request_id = keywords.get("request_id")
    traceparent = keywords.get("traceparent")
    return CheckedRequest(
        prompts=prompts,
        sampling=from_keywords(SamplingParams, keywords),
        options=from_keywords(PromptOptions, keywords),
        model=None if model is None else checks.text("model", model),
        request_id=None if request_id is None else checks.identifier("request_id", request_id),
        traceparent=None if traceparent is None else checks.identifier("traceparent", traceparent),
        echo=echo,
        constraint=checked_constraint(keywords),
        tool_choice=checked_tool_choice(keywords),
    )


def checked_options(keywords: Mapping[str, Any]) -> PromptOptions:
    refuse_unknown_keywords(keywords, PROMPT_KEYWORDS)
    return from_keywords(PromptOptions, keywords)


def refuse_unknown_keywords(keywords: Mapping[str, Any], known: list[str]) -> None:
    unknown = keywords.keys() - known
    if not unknown:
        return
    name = min(unknown)
    similar = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    hint = f"did you mean {similar[0]}?" if similar else f"there are {', '.join(known)}"
    raise invalid(name, f"is not a supported keyword; {hint}")


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is None:
        return None
    check = checks.number(0, 1e9, "a number of seconds")
    return float(check("timeout", timeout))


def listed_prompt(prompt: Any) -> str | list[Any]:
    return checks.text_or_list("prompt", prompt, "a string, a list of token ids or a list of chat messages")


def checked_prompt(prompt: Prompt) -> CheckedPrompt:
    items = listed_prompt(prompt)
    if isinstance(items, str):
        return checks.text("prompt", items)
    if not items:
        raise invalid("prompt", "is empty")
    if isinstance(items[0], str | list):
        raise invalid("prompt", "is a list of prompts, where one prompt is needed; only generate takes a list")
    if isinstance(items[0], Mapping):
        return checked_chat(items)
    return checks.token_ids("prompt", items)


def checked_chat(messages: Any) -> Chat:
    items = checks.as_list("messages", messages, "a list of messages")
    if not items:
        raise invalid("messages", "is empty")
    return Chat([_checked_message(f"messages[{index}]", item) for index, item in enumerate(items)])


def _checked_message(name: str, message: Any) -> Message:
    if not isinstance(message, Mapping):
        raise wrong_value(name, "an object with role and content", message)
    # A reply that a client sends back has extra keys, such as `id` or `annotations`, which are ignored.
    # These two are refused, because ignoring them would lose content.
    for key in ("function_call", "audio"):
        if message.get(key):
            raise invalid(name, f"has {key}, which is not supported")
    if not message.get("role"):
        raise invalid(name, "has no role")
    role = checks.text(f"{name}.role", message["role"])
    tool_calls = checked_tool_calls(f"{name}.tool_calls", message.get("tool_calls") or ())
    if tool_calls and role != "assistant":
        raise invalid(name, "has tool_calls, which only the role assistant may have")

    texts, thinking_texts = _checked_content(f"{name}.content", message.get("content"), role)
    if refusal := _optional_text(name, message, "refusal"):
        texts.append(refusal)
    reasoning = ""
    if role == "assistant":
        reasoning = _reasoning_field(name, message) or "\n".join(thinking_texts)
    return Message(
        role=role,
        content="\n".join(texts),
        name=_optional_text(name, message, "name"),
        tool_calls=tool_calls,
        tool_call_id=_optional_text(name, message, "tool_call_id"),
        reasoning=reasoning,
    )


def _optional_text(name: str, message: Mapping[str, Any], key: str) -> str:
    return checks.text(f"{name}.{key}", message.get(key) or "")


def _reasoning_field(name: str, message: Mapping[str, Any]) -> str:
    """Returns the first reasoning field that has text. Some clients send the same reasoning under several keys."""
    for key in _REASONING_KEYS:
        value = message.get(key)
        if isinstance(value, str) and value:
            return checks.text(f"{name}.{key}", value)
    return ""


def _checked_content(name: str, content: Any, role: str) -> tuple[list[str], list[str]]:
    """Returns the texts in a message's content, and separately those of an assistant's `thinking` parts."""
    if content in (None, "") and role in ("assistant", "tool"):
        return [], []
    if isinstance(content, str):
        return [checks.text(name, content)], []
    texts = []
    thinking_texts = []
    parts = checks.as_list(name, content, "a string or a list of text parts")
    for index, part in enumerate(parts):
        part_type, text = _checked_part(f"{name}[{index}]", part)
        if part_type == "thinking" and role == "assistant":
            thinking_texts.append(text)
        else:
            texts.append(text)
    return texts, thinking_texts


def _checked_part(name: str, part: Any) -> tuple[str, str]:
    """Returns the type and the text of one content part."""
    if isinstance(part, str):
        return "text", checks.text(name, part)
    part_type = part.get("type") if isinstance(part, Mapping) else None
    if part_type in _MEDIA_TYPES:
        raise invalid(name, f"has the type {part_type}, but only text is supported")
    if not isinstance(part_type, str) or part_type not in _TEXT_KEYS:
        raise wrong_value(name, 'a text part, {"type": "text", "text": ...}', part)
    text_key = _TEXT_KEYS[part_type]
    text = part.get(text_key)
    if part_type == "thinking" and isinstance(text, list):  # Mistral's API nests text parts in a thinking part.
        lines = []
        for nested_part in text:
            line = nested_part.get("text") if isinstance(nested_part, Mapping) else nested_part
            lines.append(checks.text(name, line))
        text = "\n".join(lines)
    return part_type, checks.text(f"{name}.{text_key}", text)
