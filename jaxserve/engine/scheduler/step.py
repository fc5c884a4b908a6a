"""A step as the scheduler writes it, and the limits and buckets that bound it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from jaxserve.ipc.messages import EngineRequest, TokenLogprobs

LAST_SAMPLED = -1  # In place of a token that is still on the device: the one that the row's slot sampled last.
NO_DRAFT = -1


class NewRequest(NamedTuple):
    slot: int
    pages: list[int]
    order: EngineRequest
    output: list[int]
    adapter_slot: int = 0  # Counted from 1.


class SampleRow(msgspec.Struct, array_like=True, gc=False):
    """A token to sample, from the hidden state at `place` among the step's tokens."""

    request_id: int
    slot: int
    place: int
    position: int  # That the new token will have in its sequence.
    logprobs: int | None
    draft: int = NO_DRAFT  # The token at `place`, if it is a guess. Then this counts only if the draw before gave it.


class PromptLogprobRow(NamedTuple):
    """A prompt token to score, by the hidden state at `place`, which is that of the token before it."""

    request_id: int
    place: int
    token: int
    logprobs: int


class GrammarMasks(msgspec.Struct, array_like=True):
    """For the draws that follow a grammar: a bit for each token that they may give."""

    draws: list[int]  # By their place among the step's.
    bits: list[bytes]


class StepOutput(NamedTuple):
    """What the device made of a step."""

    tokens: list[int]  # One for each draw.
    scores: list[TokenLogprobs | None]  # One for each draw.
    prompt_scores: list[TokenLogprobs]  # One for each probe.
    finite: bool = True  # If not, some of the KV that the step wrote may be NaN.


@dataclass(slots=True)
class Step:
    installs: list[tuple[int, str]] = field(default_factory=list)  # Adapters' slots, and their keys.
    admissions: list[NewRequest] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # Of all rows, end to end.
    # For each row in turn: its slot, its count of tokens, its length and its last page. A running request grows by at
    # most one page a step, so that page is all that its slot may lack.
    rows: list[int] = field(default_factory=list)
    draws: list[SampleRow] = field(default_factory=list)
    probes: list[PromptLogprobRow] = field(default_factory=list)
    published: list[int] = field(default_factory=list)  # Pages that the prefix cache took on trust.
    drafted: dict[int, int] = field(default_factory=dict)  # Requests, and their counts of drafts.
    guided: list[int] = field(default_factory=list)  # The place in `draws` of each request that has a grammar.
