"""What calls return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0  # The prompt tokens that came from the prefix cache.

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True)
class Chunk:
    """What is new since the last chunk. Only a stream's last one has `finish_reason`, `stop_reason` and `usage`."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    usage: Usage | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stop_reason: str | int | None  # The stop string or id; None for the model's own end tokens.
    usage: Usage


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


def join(chunks: Sequence[Chunk]) -> Reply:
    """Takes a whole stream."""
    last = chunks[-1]
    assert last.finish_reason and last.usage
    token_ids = [token for chunk in chunks for token in chunk.token_ids]
    return Reply("".join(chunk.text for chunk in chunks), token_ids, last.finish_reason, last.stop_reason, last.usage)
