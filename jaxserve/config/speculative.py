"""Parses `--speculative-config`, which takes vLLM's JSON for speculative decoding."""

import contextlib
import logging
from dataclasses import dataclass
from typing import Any

from jaxserve.config import parsers
from jaxserve.config.parsers import BadValue

log = logging.getLogger("jaxserve")

EXAMPLE = """'{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4, "prompt_lookup_min": 2}'"""
DRAFT_EXAMPLE = """'{"model": "DRAFT", "num_speculative_tokens": 3}'"""

_MAX_COUNT = 63
_DEFAULT_NGRAM_LENGTH = 5
_METHODS = ("ngram", "draft_model", "eagle3")
_NGRAM_NAMES = ("ngram", "[ngram]", "ngram_gpu")  # vLLM accepts the first two as the model too.
_SCHEDULE_KEY = "num_speculative_tokens_per_batch_size"
_KEYS = (
    "method",
    "model",
    "revision",
    "num_speculative_tokens",
    _SCHEDULE_KEY,
    "prompt_lookup_min",
    "prompt_lookup_max",
)

# These keys of vLLM's are accepted whatever their value. Each has the reason why it changes nothing.
_IGNORED_KEYS = {
    "draft_tensor_parallel_size": "the draft is split over the same devices as the model",
    "max_model_len": "the draft runs at any length that the model does",
    "enforce_eager": "the draft follows --enforce-eager",
    "attention_backend": "the draft follows --attention-backend",
    "code_revision": "no code from a checkpoint is run",
    "disable_padded_drafter_batch": "it is about vLLM's own batches",
    "use_local_argmax_reduction": "it is about vLLM's own collectives",
}
# These are accepted with vLLM's default, and refused with any other value.
_DEFAULT_VALUES = {"parallel_drafting": "false", "rejection_sample_method": "standard"}
# What to use in the place of other keys.
_INSTEAD = {
    "quantization": "the draft's own quantisation is detected",
    "kv_cache_dtype": "the draft follows --kv-cache-dtype",
    "disable_by_batch_size": f'use "{_SCHEDULE_KEY}": [[1, 31, 3], [32, 32, 0]], which stops drafts from 32 requests',
    "speculative_token_tree": "the drafts are a chain of num_speculative_tokens",
    "subfolder": 'download that folder, and give its path as "model"',
}


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    """The settings of speculative decoding, under vLLM's names."""

    # "ngram", "draft_model" or "eagle3". If the user left it out, it is "auto" until the draft has been opened.
    method: str
    num_speculative_tokens: int  # The most tokens that are drafted for a request in one step.
    model: str | None = None  # The draft's folder or Hugging Face id. It is None for prompt lookup.
    revision: str | None = None
    prompt_lookup_min: int = _DEFAULT_NGRAM_LENGTH  # The shortest n-gram that is looked up.
    prompt_lookup_max: int = _DEFAULT_NGRAM_LENGTH  # The longest one.
    # Each entry has a first batch size, a last batch size and a number of drafts. They are sorted, and start at 1.
    drafts_by_batch_size: tuple[tuple[int, int, int], ...] = ()

    def fixed_drafts(self, batch_size: int) -> int | None:
        """Returns the number of drafts that the user has set for this many requests, or None if there are no ranges.

        As in vLLM, a batch size that is in no range has the number of the range before it.
        """
        if not self.drafts_by_batch_size:
            return None
        _, _, num_drafts = self.drafts_by_batch_size[0]
        for first, _, count in self.drafts_by_batch_size:
            if first <= batch_size:
                num_drafts = count
        return min(num_drafts, self.num_speculative_tokens)


def parse(value: object) -> SpeculativeConfig:
    try:
        fields = parsers.json_object(value)
    except BadValue:
        raise BadValue(f"a JSON object, such as {DRAFT_EXAMPLE} or {EXAMPLE}") from None
    fields = {key: item for key, item in fields.items() if item is not None}

    method, model = _parse_method(fields)
    for key, item in fields.items():
        _check_key(key, item)
    revision = _optional_text(fields, "revision")
    if revision and not model:
        raise BadValue('no "revision", since prompt lookup has no draft model')
    num_tokens = _optional_count(fields, "num_speculative_tokens")
    if not num_tokens:
        raise BadValue(f'"num_speculative_tokens": {3 if model else 5} in it')
    lookup_min, lookup_max = _parse_ngram_lengths({} if model else fields)
    return SpeculativeConfig(
        method=method,
        num_speculative_tokens=num_tokens,
        model=model,
        revision=revision,
        prompt_lookup_min=lookup_min,
        prompt_lookup_max=lookup_max,
        drafts_by_batch_size=_parse_schedule(fields[_SCHEDULE_KEY]) if _SCHEDULE_KEY in fields else (),
    )


def _parse_method(fields: dict[str, Any]) -> tuple[str, str | None]:
    """Returns the method, and the draft if the method has one."""
    method = str(fields.get("method", "")).strip().lower()
    model = _optional_text(fields, "model")
    if model and model.strip().lower() in _NGRAM_NAMES:
        method = method or "ngram"
        model = None
    if method in _NGRAM_NAMES:
        if model:
            raise BadValue('no draft model with "ngram", or else the method "draft_model" or "eagle3"')
        return "ngram", None
    if method and method not in _METHODS:
        raise BadValue(f"{_instead_of_method(method)}; the method {method!r} is not supported")
    if not model:
        if method:
            raise BadValue(f'"model" in it, with the folder or Hugging Face id that {method} drafts with')
        raise BadValue(f"a draft model or an EAGLE-3 head, {DRAFT_EXAMPLE}, or prompt lookup, {EXAMPLE}")
    return method or "auto", model


def _instead_of_method(method: str) -> str:
    if method == "suffix":
        return '"ngram", which also drafts from earlier text'
    if method in ("eagle", "medusa", "mlp_speculator") or method.endswith("mtp"):
        return '"eagle3" with an EAGLE-3 head for this model, or "draft_model" with a small model of its family'
    return f"one of {', '.join(_METHODS)}"


def _check_key(key: str, value: object) -> None:
    if key in _KEYS:
        return
    if key in _IGNORED_KEYS:
        log.info("%s in the speculative config is ignored: %s", key, _IGNORED_KEYS[key])
    elif key in _DEFAULT_VALUES:
        if str(value).lower() != _DEFAULT_VALUES[key]:  # From a YAML file, every value is text.
            raise BadValue(f"leave out {key!r}, which is supported only as {_DEFAULT_VALUES[key]}")
    else:
        instead = _INSTEAD.get(key, f"the keys are {', '.join(_KEYS)}")
        raise BadValue(f"no {key!r}; {instead}")


def _parse_ngram_lengths(fields: dict[str, Any]) -> tuple[int, int]:
    """As in vLLM, one length that is given stands for both."""
    shortest = _optional_count(fields, "prompt_lookup_min")
    longest = _optional_count(fields, "prompt_lookup_max")
    shortest = shortest or longest or _DEFAULT_NGRAM_LENGTH
    longest = longest or shortest
    if shortest > longest:
        raise BadValue("a prompt_lookup_min that is no more than prompt_lookup_max")
    return shortest, longest


def _parse_schedule(value: object) -> tuple[tuple[int, int, int], ...]:
    form = f"{_SCHEDULE_KEY} as a list of [first batch size, last batch size, drafts], such as [[1, 8, 3], [9, 64, 1]]"
    if not isinstance(value, list | tuple) or not value:
        raise BadValue(form)
    ranges = []
    for entry in value:
        if not isinstance(entry, list | tuple) or len(entry) != 3:
            raise BadValue(form)
        try:
            ranges.append((parsers.count(entry[0]), parsers.count(entry[1]), parsers.index(entry[2])))
        except BadValue:
            raise BadValue(form) from None
    ranges.sort()

    if ranges[0][0] != 1:
        raise BadValue(f"a range in {_SCHEDULE_KEY} that starts at 1")
    previous_last = 0
    for first, last, _ in ranges:
        if not previous_last < first <= last:
            raise BadValue(f"ranges in {_SCHEDULE_KEY} that are not empty and do not overlap, unlike {first} to {last}")
        previous_last = last
    return tuple(ranges)


def _optional_text(fields: dict[str, Any], key: str) -> str | None:
    if key not in fields:
        return None
    try:
        return parsers.text(fields[key])
    except BadValue:
        raise BadValue(f"one piece of text as {key}") from None


def _optional_count(fields: dict[str, Any], key: str) -> int | None:
    if key not in fields:
        return None
    with contextlib.suppress(BadValue):
        count = parsers.count(fields[key])
        if count <= _MAX_COUNT:
            return count
    raise BadValue(f"a whole number from 1 to {_MAX_COUNT} as {key}")
