"""Packs a step into the int32 arrays that go to the device, and unpacks its results.

Each `pack` function runs on the host, and stands beside the `unpack` that a compiled program applies to its array.
Padding names the slot after the last real one, which no request has.
"""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxserve.engine.scheduler.step import (
    DrafterRow,
    GrammarMasks,
    NewRequest,
    PoolRow,
    PromptLogprobRow,
    SampleRow,
    Step,
    StepOutput,
)
from jaxserve.ipc.messages import TokenLogprobs
from jaxserve.planning.limits import Limits
from jaxserve_client.keywords import MAX_LOGPROB_TOKEN_IDS
from jaxserve_sharding.padding import ceil_div

NEW_REQUESTS_PER_CALL = 8

# A slot's options, as 32-bit words. Its `logprob_token_ids` follow them. `sampler.RowOptions` has the same fields.
_FLOAT_OPTIONS = ("temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
_INT_OPTIONS = ("top_k", "choice", "adjusts_logits", "min_length", "logprobs", "lora_slot", "has_grammar")
_OPTIONS = np.dtype(
    [(name, np.float32) for name in _FLOAT_OPTIONS]
    + [(name, np.int32) for name in _INT_OPTIONS]
    + [("seed", np.uint32, 2)]
)
_FIXED_OPTION_WORDS = _OPTIONS.itemsize // 4

NO_TOKEN = -1  # Stands for a top token where a distribution has no more.

# A slot's token history has a word for each token of the vocabulary: two flags, and above them the token's count in
# the output.
IN_PROMPT = 1
BANNED_BEFORE_MIN_TOKENS = 2
ONCE_IN_OUTPUT = 4


class ForwardInputs(NamedTuple):
    tokens: Any  # [tokens]
    slots: Any  # [rows]
    num_tokens: Any  # [rows]
    lengths: Any  # [rows]
    page_updates: Any  # [updates, 4]: a group, a slot, a column and a page
    segments: Any  # [segments, 3]: a size, a source and a destination, for the recurrent layers


class DrafterInputs(NamedTuple):
    """`tokens` is [tokens], and the others are [rows]."""

    tokens: Any
    slots: Any
    sizes: Any
    ends: Any
    token_indices: Any
    num_drafts: Any


def pack_forward(step: Step, num_tokens: int, limits: Limits) -> np.ndarray:
    tokens = np.zeros(num_tokens, np.int32)
    tokens[: len(step.tokens)] = array("i", step.tokens)
    rows = _padded_table(step.rows, (limits.max_rows(num_tokens), 3), limits)
    updates_shape = limits.max_page_updates(num_tokens), 4
    page_updates = _padded_table(step.page_changes.table_updates, updates_shape, limits, slot_column=1)
    segments = np.zeros(3 * limits.max_segments(num_tokens), np.int32)
    segments[: len(step.page_changes.states.segments)] = array("i", step.page_changes.states.segments)
    return np.concatenate([tokens, rows.ravel(), page_updates.ravel(), segments])


def unpack_forward(packed: Any, num_tokens: int, limits: Limits) -> ForwardInputs:
    end_of_rows = num_tokens + 3 * limits.max_rows(num_tokens)
    slots, row_tokens, lengths = packed[num_tokens:end_of_rows].reshape(-1, 3).T
    end_of_updates = end_of_rows + 4 * limits.max_page_updates(num_tokens)
    page_updates = packed[end_of_rows:end_of_updates].reshape(-1, 4)
    segments = packed[end_of_updates:].reshape(limits.max_segments(num_tokens), 3)
    return ForwardInputs(packed[:num_tokens], slots, row_tokens, lengths, page_updates, segments)


def pack_drafter_rows(rows: Sequence[DrafterRow], num_tokens: int, num_rows: int, limits: Limits) -> np.ndarray:
    tokens: list[int] = []
    words: list[int] = []
    for row in rows:
        tokens += row.tokens
        words += row.slot, len(row.tokens), row.end, row.token_index, row.num_drafts
    padded_tokens = np.zeros(num_tokens, np.int32)
    padded_tokens[: len(tokens)] = array("i", tokens)
    return np.concatenate([padded_tokens, _padded_table(words, (num_rows, 5), limits).ravel()])


def unpack_drafter_rows(packed: Any, num_tokens: int) -> DrafterInputs:
    return DrafterInputs(packed[:num_tokens], *packed[num_tokens:].reshape(-1, 5).T)


def pack_sample_rows(rows: Sequence[SampleRow], size: int, limits: Limits) -> np.ndarray:
    words: list[int] = []
    for row in rows:
        words += row.slot, row.token_index, row.position, row.draft
    return _padded_table(words, (size, 4), limits)


def pack_prompt_logprob_rows(rows: Sequence[PromptLogprobRow], limits: Limits) -> np.ndarray:
    table = np.zeros((limits.prompt_logprob_rows, 3), np.int32)
    if rows:
        table[: len(rows)] = [(row.token_index, row.token, row.logprobs) for row in rows]
    return table


def unpack_columns(packed: Any) -> tuple[Any, ...]:
    """Returns the fields of either kind of row above, each as one array, in the order in which they were packed."""
    return tuple(packed.T)


def pack_pool_rows(rows: Sequence[PoolRow], size: int, limits: Limits) -> np.ndarray:
    """Returns the row that each token of the largest step is summed into. It is `size` for those that are in none."""
    row_of_token = np.full(limits.token_buckets[-1], size, np.int32)
    for index, row in enumerate(rows):
        row_of_token[row.token_index : row.token_index + row.num_tokens] = index
    return row_of_token


def pack_grammar_masks(masks: GrammarMasks, size: int, vocab_size: int) -> np.ndarray:
    """Returns a bit for each token that a row may not sample, 32 to a word."""
    banned = np.zeros((size, ceil_div(vocab_size, 32)), np.int32)
    if masks.rows:
        num_words = min(min(map(len, masks.bits)) // 4, banned.shape[1])  # Masks and the mesh pad in their own ways.
        allowed = b"".join(bits[: 4 * num_words] for bits in masks.bits)
        banned[masks.rows, :num_words] = ~np.frombuffer(allowed, np.int32).reshape(-1, num_words)
    return banned


def unpack_grammar_masks(banned: Any, vocab_size: int) -> Any:
    bits = (banned[:, :, None] >> np.arange(32, dtype=np.int32)) & 1
    return bits.reshape(len(banned), -1)[:, :vocab_size] > 0


def num_option_words(limits: Limits) -> int:
    return _FIXED_OPTION_WORDS + min(limits.max_logprobs, MAX_LOGPROB_TOKEN_IDS)


def pack_new_requests(new_requests: Sequence[NewRequest], limits: Limits) -> np.ndarray:
    """Each line is a slot, its options, and its page table in each cache group."""
    width = limits.page_table_width
    options_end = 1 + num_option_words(limits)
    table = _padded_table([], (NEW_REQUESTS_PER_CALL, options_end + limits.cache.num_groups * width), limits)
    for line, new_request in zip(table, new_requests, strict=False):
        line[0] = new_request.slot
        options = _pack_options(new_request)
        line[1 : 1 + len(options)] = options
        for group, pages in enumerate(new_request.page_tables):
            start = options_end + group * width
            line[start : start + len(pages)] = array("i", pages)
    return table


def unpack_new_requests(packed: Any, limits: Limits) -> tuple[Any, Any, Any]:
    """Returns the slots, their option words, and their page tables as [requests, groups, columns]."""
    options_end = 1 + num_option_words(limits)
    page_tables = packed[:, options_end:].reshape(len(packed), limits.cache.num_groups, -1)
    return packed[:, 0], packed[:, 1:options_end], page_tables


def _pack_options(new_request: NewRequest) -> np.ndarray:
    request = new_request.request
    sampling = request.sampling
    min_length = 0
    if sampling.min_tokens and not request.grammar:  # A grammar's masks take care of min_tokens.
        min_length = len(request.prompt) + sampling.min_tokens
    derived = {
        "min_length": min_length,
        "logprobs": 0 if sampling.logprobs is None else sampling.logprobs + 1,
        "lora_slot": new_request.lora_slot,
        "has_grammar": request.has_masks,
        "seed": divmod(sampling.seed % 2**64, 2**32),
    }
    names = (*_FLOAT_OPTIONS, *_INT_OPTIONS, "seed")
    values = tuple(derived[name] if name in derived else getattr(sampling, name) for name in names)
    words = np.array([values], _OPTIONS).view(np.int32)
    if not sampling.logprob_token_ids:
        return words
    return np.concatenate([words, np.array(sampling.logprob_token_ids, np.int32) + 1])  # Zeros then stand for none.


def unpack_options(words: Any) -> dict[str, Any]:
    options = {}
    for index, name in enumerate(_FLOAT_OPTIONS + _INT_OPTIONS):
        options[name] = words[:, index].view(_OPTIONS[name])
    options["seed"] = words[:, len(options) : _FIXED_OPTION_WORDS].view(np.uint32)
    options["logprob_token_ids"] = words[:, _FIXED_OPTION_WORDS:] - 1
    return options


def pack_penalty_state(new_request: NewRequest, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns a slot's token history and its logit bias, each as long as the padded vocabulary."""
    sampling = new_request.request.sampling
    output_counts = np.bincount(np.array(new_request.output, np.int32), minlength=vocab_size)
    history = output_counts.astype(np.int32) * ONCE_IN_OUTPUT
    history[new_request.request.prompt] |= IN_PROMPT
    history[list(sampling.min_tokens_banned_ids)] |= BANNED_BEFORE_MIN_TOKENS
    bias = np.zeros(vocab_size, np.float32)
    bias[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
    return history, bias


def unpack_step_output(
    step: Step, sampled: np.ndarray | None, prompt_chunks: Sequence[np.ndarray], *, finite: bool
) -> StepOutput:
    """In all of these arrays, a line is a token, its rank, its logprob, the top tokens and their logprobs."""
    prompt_lines = (line for chunk in prompt_chunks for line in chunk)
    prompt_logprobs = []
    for prompt_row, line in zip(step.prompt_logprob_rows, prompt_lines, strict=False):
        prompt_logprobs.append(_unpack_logprobs(line, prompt_row.logprobs))
    if sampled is None:
        return StepOutput([], [], prompt_logprobs, finite)

    tokens = sampled[: len(step.sample_rows), 0].tolist()
    logprobs = [
        None if row.logprobs is None else _unpack_logprobs(sampled[index], row.logprobs)
        for index, row in enumerate(step.sample_rows)
    ]
    return StepOutput(tokens, logprobs, prompt_logprobs, finite)


def unpack_drafts(step: Step, drafts: np.ndarray) -> list[list[int]]:
    return [line[: row.num_drafts] for row, line in zip(step.draft_rows, drafts.tolist(), strict=False)]


def _unpack_logprobs(line: np.ndarray, num_top: int) -> TokenLogprobs:
    id_words, logprob_words = line[3:].reshape(2, -1)[:, :num_top]
    top_ids = [token for token in id_words.tolist() if token != NO_TOKEN]
    top_logprobs = logprob_words[: len(top_ids)].view(np.float32).tolist()
    logprob = float(line.view(np.float32)[2])
    return TokenLogprobs(logprob, int(line[1]), top_ids, top_logprobs)


def _padded_table(words: Sequence[int], shape: tuple[int, int], limits: Limits, slot_column: int = 0) -> np.ndarray:
    """Returns `words` as the first lines of a table. The other lines are padding."""
    table = np.zeros(shape, np.int32)
    table[:, slot_column] = limits.max_num_seqs
    table.ravel()[: len(words)] = array("i", words)
    return table
