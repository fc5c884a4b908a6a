"""Declares a request's sampling and prompt keywords, each with its check. docs/api.md says what they mean."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from jaxserve_client import checks
from jaxserve_client.checks import Check, boolean, integer, invalid, number
from jaxserve_client.tools import Tool, checked_tools

T = TypeVar("T", "SamplingParams", "PromptOptions", "EmbeddingOptions")

MAX_CHOICES = 128
MAX_LOGPROB_TOKEN_IDS = 256
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

# These are bounded because each choice carries its own copy.
_MAX_LENGTHS = {
    "logit_bias": 16384,
    "stop_token_ids": 4096,
    "cache_salt": 1024,
    "logprob_token_ids": MAX_LOGPROB_TOKEN_IDS,
}
_MAX_BAD_WORD_CHARACTERS = 8192
_MIN_POSITIVE = sys.float_info.min
_MAX_FLOAT = sys.float_info.max

# Some vLLM clients send these with every request. There is no beam search, so only these values are accepted.
BEAM_SEARCH_DEFAULTS = {"use_beam_search": False, "length_penalty": 1.0, "early_stopping": False}


def _keyword(default: Any, check: Check) -> Any:
    return field(default=default, metadata={"check": check})


def _allowed_token_ids(name: str, value: Any) -> list[int]:
    token_ids = checks.token_ids(name, value)
    if not token_ids:
        raise invalid(name, "is empty, so no token could be sampled; leave it out to allow all")
    return token_ids


_penalty = number(-2, 2, "a number from -2 to 2")


@dataclass(frozen=True)
class SamplingParams:
    """The keywords that control generation. For a field that is None, the server uses its default."""

    max_tokens: int | None = _keyword(None, integer(0))
    min_tokens: int = _keyword(0, integer(0))
    temperature: float | None = _keyword(None, number(0, 1e30, "a number from 0 to 1e30"))
    top_p: float | None = _keyword(None, number(_MIN_POSITIVE, 1, "above 0 and at most 1"))
    top_k: int | None = _keyword(None, integer(-1))
    min_p: float | None = _keyword(None, number(0, 1, "a number from 0 to 1"))
    seed: int | None = _keyword(None, integer(-(2**63), 2**63 - 1))
    n: int = _keyword(1, integer(1, MAX_CHOICES))
    best_of: int | None = _keyword(None, integer(1, MAX_CHOICES))
    presence_penalty: float | None = _keyword(None, _penalty)
    frequency_penalty: float | None = _keyword(None, _penalty)
    repetition_penalty: float | None = _keyword(None, number(_MIN_POSITIVE, _MAX_FLOAT, "a number above 0"))
    logit_bias: Mapping[int, float] | None = _keyword(None, checks.logit_bias)
    stop: Sequence[str] = _keyword((), checks.stop_strings)
    stop_token_ids: Sequence[int] = _keyword((), checks.token_ids)
    include_stop_str_in_output: bool = _keyword(False, boolean)
    ignore_eos: bool = _keyword(False, boolean)
    logprobs: int | None = _keyword(None, integer(0))
    prompt_logprobs: int | None = _keyword(None, integer(0))
    skip_special_tokens: bool = _keyword(True, boolean)
    spaces_between_special_tokens: bool = _keyword(True, boolean)
    truncate_prompt_tokens: int | None = _keyword(None, integer(-1))
    cache_salt: str | None = _keyword(None, checks.text)
    thinking_token_budget: int | None = _keyword(None, integer(-1))
    include_reasoning: bool = _keyword(True, boolean)
    allowed_token_ids: Sequence[int] = _keyword((), _allowed_token_ids)
    bad_words: Sequence[str] = _keyword((), checks.stop_strings)
    logprob_token_ids: Sequence[int] = _keyword((), checks.token_ids)
    priority: int | None = _keyword(None, integer(-(2**63), 2**63 - 1))

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise invalid("min_tokens", f"is {self.min_tokens}, which is more than max_tokens, {self.max_tokens}")
        if self.best_of is not None and self.best_of < self.n:
            raise invalid("best_of", f"is {self.best_of}, which is less than n, {self.n}")
        if self.truncate_prompt_tokens == 0:
            raise checks.wrong_value("truncate_prompt_tokens", "-1 or at least 1", 0)
        for name, max_length in _MAX_LENGTHS.items():
            value = getattr(self, name)
            if value and len(value) > max_length:
                raise invalid(name, f"may have a length of {max_length}, not {len(value)}")
        if sum(map(len, self.bad_words)) > _MAX_BAD_WORD_CHARACTERS:
            raise invalid("bad_words", f"may have {_MAX_BAD_WORD_CHARACTERS} characters in all")

    @property
    def num_logprobs(self) -> int | None:
        """How many tokens' logprobs are reported beside that of each sampled token. With None, not even that one is."""
        return len(self.logprob_token_ids) or self.logprobs

    @property
    def ranks_choices(self) -> bool:
        """Whether more choices are generated than returned, so that none is sent until all have finished."""
        return self.best_of is not None and self.best_of > self.n


@dataclass(frozen=True)
class PromptOptions:
    """The keywords that control how a text or a chat becomes token ids."""

    add_special_tokens: bool | None = _keyword(None, boolean)
    add_generation_prompt: bool | None = _keyword(None, boolean)
    continue_final_message: bool = _keyword(False, boolean)
    chat_template_kwargs: Mapping[str, Any] | None = _keyword(None, checks.json_object)
    tools: Sequence[Tool] = _keyword((), checked_tools)
    split_special_tokens: bool | None = _keyword(None, boolean)
    reasoning_effort: str | None = _keyword(None, checks.one_of(*REASONING_EFFORTS))

    def __post_init__(self) -> None:
        if self.continue_final_message and self.add_generation_prompt:
            raise invalid("continue_final_message", "cannot be set together with add_generation_prompt")
        for name in ("messages", "chat_template"):
            if self.chat_template_kwargs and name in self.chat_template_kwargs:
                raise invalid("chat_template_kwargs", f"cannot set {name}")


@dataclass(frozen=True)
class EmbeddingOptions:
    """The keywords that control a pooled vector. For a field that is None, the checkpoint decides."""

    dimensions: int | None = _keyword(None, integer(1))
    normalize: bool | None = _keyword(None, boolean)


SAMPLING_KEYWORDS = [keyword.name for keyword in fields(SamplingParams)] + list(BEAM_SEARCH_DEFAULTS)
PROMPT_KEYWORDS = [keyword.name for keyword in fields(PromptOptions)]


def from_keywords(cls: type[T], keywords: Mapping[str, Any]) -> T:
    """Checks the keywords that are fields of `cls`, and builds it from them. A value of None counts as absent."""
    values = {}
    for keyword in fields(cls):
        value = keywords.get(keyword.name)
        if value is not None:
            check = keyword.metadata["check"]
            values[keyword.name] = check(keyword.name, value)
    return cls(**values)
