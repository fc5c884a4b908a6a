"""A step as the scheduler hands it to the devices, and what they make of it.

A step is built while the one before it may still be checking drafts. Its lengths and positions assume that all of those
are rejected, and the device adds the number that it accepted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np

from jaxserve.engine.kv_cache.manager import PageChanges
from jaxserve.ipc.messages import EngineRequest, TokenLogprobs

ON_DEVICE = -1  # Stands for a token that the device has sampled or drafted, and that has not reached the host yet.
NO_DRAFT = -2
REJECTED = -2  # This is the token of a sample row that follows a wrong draft.


class NewRequest(NamedTuple):
    """A request that enters a slot, for the first time or after it was preempted."""

    slot: int
    page_tables: list[list[int]]  # One for each cache group.
    request: EngineRequest
    output: list[int]  # The tokens that it has generated so far.
    lora_slot: int = 0  # Counted from 1.


class SampleRow(msgspec.Struct, array_like=True, gc=False):
    """A token to sample, from the hidden state of one of the step's tokens."""

    request_id: int
    slot: int
    token_index: int  # Among the step's tokens.
    position: int  # The position that the new token will have in its sequence.
    logprobs: int | None
    # If the token at `token_index` is a draft, this is it. The row then counts only if the row before sampled it.
    draft: int = NO_DRAFT


class PromptLogprobRow(NamedTuple):
    """A prompt token whose logprob is wanted. It comes from the hidden state of the token before it."""

    request_id: int
    token_index: int  # That of the token before it, among the step's tokens.
    token: int
    logprobs: int


class PoolRow(NamedTuple):
    """Tokens of one request whose final hidden states are summed, for its embedding."""

    request_id: int
    token_index: int  # That of the first of them, among the step's tokens.
    num_tokens: int
    is_last: bool  # They end the prompt.


class DrafterRow(msgspec.Struct, array_like=True, gc=False):
    """Tokens of one request that the drafter reads after the step. The device adds the drafts that the step accepts."""

    request_id: int
    slot: int
    tokens: list[int]
    end: int  # The position after the last of them.
    token_index: int = 0  # For an EAGLE head: among the step's tokens, that of the one before the first of them.
    num_drafts: int = 0  # The number to draft after them.


class GrammarMasks(msgspec.Struct, array_like=True):
    """For the sample rows with a grammar, a forced token or a filter: a bit for each token that they may sample."""

    rows: list[int]  # Indices among the step's sample rows.
    bits: list[bytes]


@dataclass(slots=True)
class Step:
    """One forward pass over a ragged batch, in which each scheduled request is a row, and the sampling after it."""

    lora_loads: list[tuple[int, str]] = field(default_factory=list)  # LoRA slots, and the keys of their new adapters.
    new_requests: list[NewRequest] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # Those of all rows, end to end.
    rows: list[int] = field(default_factory=list)  # A slot, a number of tokens and a length for each, end to end.
    page_changes: PageChanges = field(default_factory=PageChanges)
    sample_rows: list[SampleRow] = field(default_factory=list)
    prompt_logprob_rows: list[PromptLogprobRow] = field(default_factory=list)
    pool_rows: list[PoolRow] = field(default_factory=list)
    num_drafts: dict[int, int] = field(default_factory=dict)  # By request, for those that have some.
    grammar_rows: list[int] = field(default_factory=list)  # The first sample row of each request that needs masks.
    fill_rows: list[DrafterRow] = field(default_factory=list)  # The drafter only computes their KV.
    draft_rows: list[DrafterRow] = field(
        default_factory=list
    )  # It then drafts for these, those with most drafts first.

    @property
    def num_rows(self) -> int:
        return len(self.rows) // 3


class StepOutput(NamedTuple):
    tokens: list[int]  # One for each sample row.
    logprobs: list[TokenLogprobs | None]  # One for each sample row.
    prompt_logprobs: list[TokenLogprobs]  # One for each prompt logprob row.
    finite: bool = True  # If it is false, some of the KV that the step wrote may be NaN.
    drafts: Sequence[list[int]] = ()  # For each of the step's `draft_rows`.
    pooled: Sequence[np.ndarray] = ()  # The sum for each of the step's `pool_rows`.
