"""Checks a request for embeddings, and cuts a long list of inputs into several."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from jaxserve_client import checks
from jaxserve_client.keywords import EmbeddingOptions, from_keywords
from jaxserve_client.requests import CheckedRequest, checked_request, refuse_unknown_keywords

EmbeddingInput = str | Sequence[int]

# These mean what they do for generation.
_SHARED_KEYWORDS = (
    "model",
    "request_id",
    "truncate_prompt_tokens",
    "add_special_tokens",
    "split_special_tokens",
    "cache_salt",
    "priority",
)
EMBEDDING_KEYWORDS = ["dimensions", "normalize", *_SHARED_KEYWORDS]

# One call of the SDK sends at most this much, which fits in a gRPC message.
_BATCH_INPUTS = 512
_BATCH_LENGTH = 2**21  # In characters or token ids.


def is_one_input(value: Any) -> bool:
    """Says whether this is a text or a list of token ids, and not a list of those."""
    if isinstance(value, str):
        return True
    return len(value) > 0 and isinstance(value[0], Integral)


def listed(value: Any) -> str | list[Any]:
    return checks.text_or_list("input", value, "a string, a list of token ids, or a list of either")


def checked_embedding_request(value: Any, keywords: Mapping[str, Any]) -> CheckedRequest:
    refuse_unknown_keywords(keywords, [*EMBEDDING_KEYWORDS, "traceparent"])
    value = listed(value)
    if is_one_input(value):
        inputs = [_checked_input("input", value)]
    else:
        inputs = [_checked_input(f"input[{index}]", item) for index, item in enumerate(value)]
    shared = {name: keywords.get(name) for name in (*_SHARED_KEYWORDS, "traceparent")}
    request = checked_request(inputs, shared | {"max_tokens": 0})
    return replace(request, embedding=from_keywords(EmbeddingOptions, keywords), prompt_field="input")


def in_batches(request: CheckedRequest, max_inputs: int = _BATCH_INPUTS) -> Iterator[CheckedRequest]:
    batch: list[Any] = []
    length = 0
    for prompt in request.prompts:
        assert isinstance(prompt, str | list)
        if batch and (len(batch) == max_inputs or length + len(prompt) > _BATCH_LENGTH):
            yield replace(request, prompts=batch)
            batch = []
            length = 0
        batch.append(prompt)
        length += len(prompt)
    if batch:
        yield replace(request, prompts=batch)


def _checked_input(name: str, value: Any) -> str | list[int]:
    if isinstance(value, str):
        return checks.text(name, value)
    token_ids = checks.token_ids(name, checks.as_list(name, value, "a string or a list of token ids"))
    if not token_ids:
        raise checks.invalid(name, "is empty")
    return token_ids
