"""Defines the types that calls return, and joins a stream's chunks into a whole reply."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

FinishReason = Literal["stop", "length", "abort", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Usage:
    """The token counts of a request."""

    prompt_tokens: int
    completion_tokens: int  # Summed over all choices.
    cached_tokens: int = 0  # The prompt tokens that came from the prefix cache.
    reasoning_tokens: int = 0  # The completion tokens that were reasoning.

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log probability. It is from the raw logits, unless the server has another --logprobs-mode."""

    token_id: int
    piece: bytes  # Its text in UTF-8, which may be only a part of a character.
    logprob: float | None  # None for a prompt's first token, which nothing predicts.
    rank: int  # 1 is the likeliest, and 0 is unknown.
    top: Sequence["Logprob"] = ()  # The likeliest tokens at this position, best first, or `logprob_token_ids`.

    @property
    def text(self) -> str:
        return self.piece.decode(errors="replace")


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A tool call, or in a stream a part of one. Parts share an index, and only the first has the id and the name."""

    id: str
    name: str
    arguments: str  # A JSON object, or the next part of one.
    index: int = 0

    def as_dict(self) -> dict[str, Any]:
        """Returns the call in OpenAI's format, for use in a chat message."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class Chunk:
    """The new output of the choice `index`. Only its last chunk has `finish_reason`, `stop_reason` and `usage`."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # The stop string or id; None for the model's EOS tokens.
    usage: Usage | None = None  # The counts for the whole request so far.
    index: int = 0
    logprobs: list[Logprob] | None = None  # One for each of `token_ids`.
    prompt_logprobs: list[Logprob] | None = None  # One for each prompt token, on a choice's first chunk.
    tool_calls: list[ToolCall] | None = None
    reasoning: str = ""


@dataclass(frozen=True, slots=True)
class Reply:
    """A complete reply. `choices` has each choice as one chunk, and the other fields repeat the first choice."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stop_reason: str | int | None
    usage: Usage
    logprobs: list[Logprob] | None
    prompt_logprobs: list[Logprob] | None
    choices: list[Chunk] = field(repr=False)
    tool_calls: list[ToolCall] | None = None
    reasoning: str = ""

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant message, which can be appended to a chat."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.as_dict() for call in self.tool_calls]
        return message


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """The served model and the settings that it runs with."""

    names: list[str]
    max_model_len: int
    vocab_size: int
    dtype: str
    device: str
    tensor_parallel_size: int
    attention_backend: str
    kv_cache_tokens: int  # Over all replicas.
    version: str
    pipeline_parallel_size: int = 1
    nnodes: int = 1
    adapters: list[str] = field(default_factory=list)  # The entries of `names` that are LoRA adapters.
    data_parallel_size: int = 1


def join(chunks: Sequence[Chunk]) -> Reply:
    """Joins all the chunks of a finished stream."""
    by_choice: dict[int, list[Chunk]] = {}
    for chunk in chunks:
        by_choice.setdefault(chunk.index, []).append(chunk)
    choices = [_join_choice(by_choice[index]) for index in sorted(by_choice)]
    first = choices[0]
    usage = chunks[-1].usage
    assert first.finish_reason and usage
    return Reply(
        text=first.text,
        token_ids=first.token_ids,
        finish_reason=first.finish_reason,
        stop_reason=first.stop_reason,
        usage=usage,
        logprobs=first.logprobs,
        prompt_logprobs=first.prompt_logprobs,
        choices=choices,
        tool_calls=first.tool_calls,
        reasoning=first.reasoning,
    )


def join_calls(parts: Iterable[ToolCall]) -> list[ToolCall]:
    """Joins the streamed parts of tool calls into whole calls."""
    calls = []
    for _, group in itertools.groupby(parts, lambda part: part.index):
        call_parts = list(group)
        arguments = "".join(part.arguments for part in call_parts)
        calls.append(replace(call_parts[0], arguments=arguments))
    return calls


def _join_choice(chunks: Sequence[Chunk]) -> Chunk:
    token_ids: list[int] = []
    logprobs: list[Logprob] = []
    call_parts: list[ToolCall] = []
    for chunk in chunks:
        token_ids += chunk.token_ids
        if chunk.logprobs:
            logprobs += chunk.logprobs
        if chunk.tool_calls:
            call_parts += chunk.tool_calls
    return replace(
        chunks[-1],
        text="".join(chunk.text for chunk in chunks),
        token_ids=token_ids,
        logprobs=logprobs or None,
        prompt_logprobs=chunks[0].prompt_logprobs,
        tool_calls=join_calls(call_parts) or None,
        reasoning="".join(chunk.reasoning for chunk in chunks),
    )
