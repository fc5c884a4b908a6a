"""What calls return."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

FinishReason = Literal["stop", "length", "abort", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int  # Of all choices.
    cached_tokens: int = 0  # The prompt tokens that came from the prefix cache.

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True)
class Logprob:
    """How likely the model found a token, by its raw logits."""

    token_id: int
    piece: bytes  # Its text in UTF-8, which may be only a part of a character.
    logprob: float | None  # None for a prompt's first token, which nothing predicts.
    rank: int  # 1 is the likeliest.
    top: Sequence["Logprob"] = ()  # The likeliest tokens at this position, best first.

    @property
    def text(self) -> str:
        return self.piece.decode(errors="replace")


@dataclass(frozen=True, slots=True)
class ToolCall:
    """In a stream a call may come in parts. They share an index, and only the first has the id and the name."""

    id: str
    name: str
    arguments: str  # A JSON object, or the next part of one.
    index: int = 0

    def as_dict(self) -> dict[str, Any]:
        """In OpenAI's shape, for a message."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True, slots=True)
class Chunk:
    """What is new in the choice `index`. Only a choice's last chunk has `finish_reason`, `stop_reason` and `usage`."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # The stop string or id; None for the model's own end tokens.
    usage: Usage | None = None  # Of the whole request so far.
    index: int = 0
    logprobs: list[Logprob] | None = None  # One for each of `token_ids`.
    prompt_logprobs: list[Logprob] | None = None  # One for each prompt token, on a choice's first chunk.
    tool_calls: list[ToolCall] | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    """`choices` has each choice whole, as one chunk. The other fields are those of the first."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stop_reason: str | int | None
    usage: Usage
    logprobs: list[Logprob] | None
    prompt_logprobs: list[Logprob] | None
    choices: list[Chunk] = field(repr=False)
    tool_calls: list[ToolCall] | None = None

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to add to a chat."""
        calls = {"tool_calls": [call.as_dict() for call in self.tool_calls]} if self.tool_calls else {}
        return {"role": "assistant", "content": self.text, **calls}


@dataclass(frozen=True, slots=True)
class ModelInfo:
    names: list[str]
    max_model_len: int
    vocab_size: int
    dtype: str
    device: str
    tensor_parallel_size: int
    attention_backend: str
    kv_cache_tokens: int
    version: str
    pipeline_parallel_size: int = 1
    nnodes: int = 1
    adapters: list[str] = field(default_factory=list)  # Those of `names` that are LoRA adapters.


def join(chunks: Sequence[Chunk]) -> Reply:
    """Takes a whole stream."""
    by_choice: dict[int, list[Chunk]] = {}
    for chunk in chunks:
        by_choice.setdefault(chunk.index, []).append(chunk)
    choices = [_join_choice(by_choice[index]) for index in sorted(by_choice)]
    first, usage = choices[0], chunks[-1].usage
    assert first.finish_reason and usage
    ending = first.finish_reason, first.stop_reason
    scores = first.logprobs, first.prompt_logprobs
    return Reply(first.text, first.token_ids, *ending, usage, *scores, choices, first.tool_calls)


def join_calls(parts: Iterable[ToolCall]) -> list[ToolCall]:
    calls = [list(own) for _, own in itertools.groupby(parts, lambda part: part.index)]
    return [replace(own[0], arguments="".join(part.arguments for part in own)) for own in calls]


def _join_choice(chunks: Sequence[Chunk]) -> Chunk:
    return replace(
        chunks[-1],
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        logprobs=[logprob for chunk in chunks for logprob in chunk.logprobs or ()] or None,
        prompt_logprobs=chunks[0].prompt_logprobs,
        tool_calls=join_calls(call for chunk in chunks for call in chunk.tool_calls or ()) or None,
    )
