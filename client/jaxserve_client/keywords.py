"""The keywords of a request, each with its check. Their meanings stand in protos/ and in docs/api.md."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from jaxserve_client import checks
from jaxserve_client.checks import LARGEST, SMALLEST, Check, invalid, real, switch, whole
from jaxserve_client.tools import Tool, checked_tools

T = TypeVar("T", "SamplingParams", "PromptOptions")

MAX_CHOICES = 128
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_LONGEST = {"logit_bias": 16384, "stop_token_ids": 4096, "cache_salt": 1024}  # Each choice carries a copy.

# Older clients of vLLM send these with every request.
BEAM_SEARCH_DEFAULTS = {"use_beam_search": False, "length_penalty": 1.0, "early_stopping": False}


def _keyword(default: Any, check: Check) -> Any:
    return field(default=default, metadata={"check": check})


_penalty = real(-2, 2, "a number from -2 to 2")


@dataclass(frozen=True)
class SamplingParams:
    """None leaves the choice to the server."""

    max_tokens: int | None = _keyword(None, whole(0))
    min_tokens: int = _keyword(0, whole(0))
    temperature: float | None = _keyword(None, real(0, 1e30, "a number from 0 to 1e30"))
    top_p: float | None = _keyword(None, real(SMALLEST, 1, "above 0 and at most 1"))
    top_k: int | None = _keyword(None, whole(-1))
    min_p: float | None = _keyword(None, real(0, 1, "a number from 0 to 1"))
    seed: int | None = _keyword(None, whole(-(2**63), 2**63 - 1))
    n: int = _keyword(1, whole(1, MAX_CHOICES))
    best_of: int | None = _keyword(None, whole(1, MAX_CHOICES))
    presence_penalty: float | None = _keyword(None, _penalty)
    frequency_penalty: float | None = _keyword(None, _penalty)
    repetition_penalty: float | None = _keyword(None, real(SMALLEST, LARGEST, "a number above 0"))
    logit_bias: Mapping[int, float] | None = _keyword(None, checks.biases)
    stop: Sequence[str] = _keyword((), checks.stops)
    stop_token_ids: Sequence[int] = _keyword((), checks.token_ids)
    include_stop_str_in_output: bool = _keyword(False, switch)
    ignore_eos: bool = _keyword(False, switch)
    logprobs: int | None = _keyword(None, whole(0))
    prompt_logprobs: int | None = _keyword(None, whole(0))
    skip_special_tokens: bool = _keyword(True, switch)
    spaces_between_special_tokens: bool = _keyword(True, switch)
    truncate_prompt_tokens: int | None = _keyword(None, whole(-1))
    cache_salt: str | None = _keyword(None, checks.text)

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise invalid("min_tokens", f"is {self.min_tokens}, which is more than max_tokens, {self.max_tokens}")
        if self.best_of is not None and self.best_of < self.n:
            raise invalid("best_of", f"is {self.best_of}, which is less than n, {self.n}")
        if self.truncate_prompt_tokens == 0:
            raise checks.refuse("truncate_prompt_tokens", "-1 or at least 1", 0)
        for name, most in _LONGEST.items():
            if len(getattr(self, name) or ()) > most:
                raise invalid(name, f"may have a length of {most}, not {len(getattr(self, name))}")


@dataclass(frozen=True)
class PromptOptions:
    add_special_tokens: bool | None = _keyword(None, switch)
    add_generation_prompt: bool | None = _keyword(None, switch)
    continue_final_message: bool = _keyword(False, switch)
    chat_template_kwargs: Mapping[str, Any] | None = _keyword(None, checks.json_object)
    tools: Sequence[Tool] = _keyword((), checked_tools)
    split_special_tokens: bool | None = _keyword(None, switch)
    reasoning_effort: str | None = _keyword(None, checks.one_of(*REASONING_EFFORTS))

    def __post_init__(self) -> None:
        if self.continue_final_message and self.add_generation_prompt:
            raise invalid("continue_final_message", "cannot be set together with add_generation_prompt")
        for name in {"messages", "chat_template"}.intersection(self.chat_template_kwargs or ()):
            raise invalid("chat_template_kwargs", f"cannot set {name}")


SAMPLING_KEYWORDS = [*(keyword.name for keyword in fields(SamplingParams)), *BEAM_SEARCH_DEFAULTS]
PROMPT_KEYWORDS = [keyword.name for keyword in fields(PromptOptions)]


def pick(kind: type[T], given: Mapping[str, Any]) -> T:
    """Checks and takes those of the given keywords that `kind` has. None counts as not given."""
    wanted = (keyword for keyword in fields(kind) if given.get(keyword.name) is not None)
    return kind(**{keyword.name: keyword.metadata["check"](keyword.name, given[keyword.name]) for keyword in wanted})
