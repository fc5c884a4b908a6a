"""Parses `--speculative-config`, which takes vLLM's JSON for n-gram speculative decoding."""

import contextlib
from dataclasses import dataclass
from typing import Any

from jaxserve.config import parsers
from jaxserve.config.parsers import BadValue

EXAMPLE = """'{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4, "prompt_lookup_min": 2}'"""
_MAX_COUNT = 63
_DEFAULT_NGRAM_LENGTH = 5
_METHOD_KEYS = ("method", "model")  # vLLM accepts "ngram" under either.
_COUNT_KEYS = ("num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")


@dataclass(frozen=True)
class SpeculativeConfig:
    """The settings of prompt lookup, under vLLM's names."""

    num_speculative_tokens: int  # The most tokens that are drafted for a request in one step.
    prompt_lookup_min: int  # The shortest n-gram that is looked up.
    prompt_lookup_max: int  # The longest one.


def parse(value: object) -> SpeculativeConfig:
    try:
        fields = parsers.json_object(value)
    except BadValue:
        raise BadValue(f"a JSON object, such as {EXAMPLE}") from None
    fields = {key: item for key, item in fields.items() if item is not None}

    methods = {str(fields[key]).strip().lower() for key in _METHOD_KEYS if key in fields}
    if not methods or not methods <= {"ngram", "[ngram]"}:
        raise BadValue(f"prompt lookup, which is the one method, and needs no draft model: {EXAMPLE}")
    for key in fields:
        if key not in _METHOD_KEYS + _COUNT_KEYS:
            raise BadValue(f"no {key!r}; the keys are method, {', '.join(_COUNT_KEYS)}")

    num_tokens = _optional_count(fields, "num_speculative_tokens")
    lookup_min = _optional_count(fields, "prompt_lookup_min")
    lookup_max = _optional_count(fields, "prompt_lookup_max")
    if not num_tokens:
        raise BadValue('"num_speculative_tokens": 5 in it')
    # As in vLLM, one length that is given stands for both.
    lookup_min = lookup_min or lookup_max or _DEFAULT_NGRAM_LENGTH
    lookup_max = lookup_max or lookup_min
    if lookup_min > lookup_max:
        raise BadValue("a prompt_lookup_min that is no more than prompt_lookup_max")
    return SpeculativeConfig(num_tokens, lookup_min, lookup_max)


def _optional_count(fields: dict[str, Any], key: str) -> int | None:
    if key not in fields:
        return None
    with contextlib.suppress(BadValue):
        count = parsers.count(fields[key])
        if count <= _MAX_COUNT:
            return count
    raise BadValue(f"a whole number from 1 to {_MAX_COUNT} as {key}")
