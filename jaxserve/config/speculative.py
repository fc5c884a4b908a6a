"""The value of --speculative-config, in vLLM's JSON."""

from dataclasses import dataclass

from jaxserve.config import parsers
from jaxserve.config.parsers import Expected

EXAMPLE = """'{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4, "prompt_lookup_min": 2}'"""
MOST = 63
_COUNTS = ("num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")


@dataclass(frozen=True)
class SpeculativeConfig:
    drafts: int  # The most tokens guessed for a request in one step.
    shortest: int  # Of the n-grams that are looked up.
    longest: int


def parse(value: object) -> SpeculativeConfig:
    try:
        given = {name: each for name, each in parsers.json_object(value).items() if each is not None}
    except Expected:
        raise Expected(f"a JSON object, such as {EXAMPLE}") from None
    ways = {str(given[name]).strip().lower() for name in ("method", "model") if name in given}
    if not ways or not ways <= {"ngram", "[ngram]"}:
        raise Expected(f"prompt lookup, which is the one method, and needs no draft model: {EXAMPLE}")
    if unknown := [name for name in given if name not in ("method", "model", *_COUNTS)]:
        raise Expected(f"no {unknown[0]!r}; the keys are method, {', '.join(_COUNTS)}")
    drafts, shortest, longest = (_count(name, given[name]) if name in given else 0 for name in _COUNTS)
    if not drafts:
        raise Expected('"num_speculative_tokens": 5 in it')
    shortest, longest = shortest or longest or 5, longest or shortest or 5
    if shortest > longest:
        raise Expected("a prompt_lookup_min that is no more than prompt_lookup_max")
    return SpeculativeConfig(drafts, shortest, longest)


def _count(name: str, value: object) -> int:
    try:
        if (count := parsers.count(value)) <= MOST:
            return count
    except Expected:
        pass
    raise Expected(f"a whole number from 1 to {MOST} as {name}")
