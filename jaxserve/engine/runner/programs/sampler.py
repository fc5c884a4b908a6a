"""Samples each row's next token on the device, with the operations in vLLM's order, and computes logprobs.

The vocabulary stays split across the devices: everything here is elementwise or a reduction along it, so logits are
never sorted or gathered. Each operation runs only when some row of the batch asks for it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve.engine.runner.packing import BANNED_BEFORE_MIN_TOKENS, IN_PROMPT, NO_TOKEN, ONCE_IN_OUTPUT
from jaxserve.engine.scheduler.step import NO_DRAFT
from jaxserve.ipc.messages import NOT_A_NUMBER

_PROB_BITS = 30  # Floats from 0 to 1 have the same order as these low bits of theirs.


class ThresholdSearch(NamedTuple):
    """How top-k and top-p search for their threshold. Only `num_bits` changes their result."""

    # A pass takes a sum for each value of these bits. With 3, a GPU takes all seven sums in one read of the vocabulary.
    # A CPU would read it seven times, and so is fastest with 1.
    bits_per_pass: int
    num_shards: int  # The number of devices that the vocabulary is split across.
    num_bits: int = _PROB_BITS  # With fewer, the threshold is rounded down, and a few more tokens are kept.

    @classmethod
    def on(cls, gpu: bool, num_shards: int) -> "ThresholdSearch":
        return cls(3 if gpu else 1, num_shards)


class ReducedVocabulary(NamedTuple):
    """Says which of the target's tokens an EAGLE head has logits for."""

    token_ids: jax.Array
    full_size: int


class RowOptions(NamedTuple):
    """Each field is [rows]. Those without a comment mean what they do in `SamplingOptions`."""

    temperature: jax.Array
    top_p: jax.Array
    min_p: jax.Array
    repetition_penalty: jax.Array
    frequency_penalty: jax.Array
    presence_penalty: jax.Array
    top_k: jax.Array
    choice: jax.Array
    adjusts_logits: jax.Array
    min_length: jax.Array  # The first position at which min_tokens no longer bans a token.
    logprobs: jax.Array  # One more than the number of top tokens to report. With 0, no logprob is computed.
    lora_slot: jax.Array  # Counted from 1. Only the forward pass reads it.
    has_grammar: jax.Array
    seed: jax.Array  # [rows, 2]
    logprob_token_ids: jax.Array  # [rows, ids], padded with NO_TOKEN.


def apply_penalties(
    logits: jax.Array, history: jax.Array, bias: jax.Array, options: RowOptions, positions: jax.Array
) -> jax.Array:
    """Applies min_tokens, logit_bias and the penalties. `logits`, `history` and `bias` are [rows, vocabulary]."""
    is_too_early = (positions < options.min_length)[:, None]
    is_banned = (history & BANNED_BEFORE_MIN_TOKENS > 0) & is_too_early
    adjusted = jnp.where(is_banned, -jnp.inf, logits) + bias

    counts = history // ONCE_IN_OUTPUT
    has_occurred = (history & IN_PROMPT > 0) | (counts > 0)
    repetition = jnp.where(has_occurred, options.repetition_penalty[:, None], 1)
    adjusted = jnp.where(adjusted > 0, adjusted / repetition, adjusted * repetition)
    frequency = options.frequency_penalty[:, None] * counts
    presence = options.presence_penalty[:, None] * (counts > 0)
    adjusted -= frequency + presence
    # The other rows still have the history of some earlier request in their slot.
    return jnp.where(options.adjusts_logits[:, None] > 0, adjusted, logits)


def add_drafts_to_history(history: jax.Array, slots: jax.Array, drafts: jax.Array) -> jax.Array:
    """Returns each row's history as it will be if the drafts up to that row are accepted."""
    one_hot = (drafts[:, None] == jnp.arange(history.shape[1])).astype(jnp.float32)
    draft_counts = _same_request_so_far(slots).astype(jnp.float32) @ one_hot
    return history + ONCE_IN_OUTPUT * draft_counts.astype(jnp.int32)


def accepted_rows(tokens: jax.Array, slots: jax.Array, drafts: jax.Array) -> jax.Array:
    """Returns which rows follow no rejected draft."""
    is_rejected = (drafts != NO_DRAFT) & (drafts != jnp.roll(tokens, 1))
    return ~(_same_request_so_far(slots) & is_rejected).any(1)


def _same_request_so_far(slots: jax.Array) -> jax.Array:
    """Returns [rows, rows]: whether the second row is of the same request as the first, and not after it."""
    return jnp.tril(slots[:, None] == slots)


def sample(
    logits: jax.Array,
    options: RowOptions,
    positions: jax.Array,
    search: ThresholdSearch,
    reduced: ReducedVocabulary | None = None,
) -> jax.Array:
    """`logits` is [rows, vocabulary]. A row whose logits hold NaN or +inf gives NOT_A_NUMBER."""

    def filter_and_sample() -> jax.Array:
        filtered = _filter_logits(logits, options, search)
        return _sample_with_noise(filtered, options, positions, reduced)

    any_is_random = (options.temperature > 0).any()
    return lax.cond(any_is_random, filter_and_sample, lambda: argmax_or_nan(logits))


def sample_and_keep_logits(
    logits: jax.Array, options: RowOptions, positions: jax.Array, search: ThresholdSearch
) -> tuple[jax.Array, jax.Array]:
    """Returns the same tokens as `sample`, and the logits that they were sampled from."""

    def filter_and_sample() -> tuple[jax.Array, jax.Array]:
        filtered = _filter_logits(logits, options, search)
        return _sample_with_noise(filtered, options, positions), filtered

    any_is_random = (options.temperature > 0).any()
    return lax.cond(any_is_random, filter_and_sample, lambda: (argmax_or_nan(logits), logits))


def _filter_logits(logits: jax.Array, options: RowOptions, search: ThresholdSearch) -> jax.Array:
    """Applies temperature, min_p, top_k and top_p. Greedy rows stay as they are, and so does a NaN."""
    is_random = options.temperature[:, None] > 0
    temperature = jnp.where(is_random, options.temperature[:, None], 1)
    scaled = (logits - logits.max(1, keepdims=True)) / temperature
    filtered = jnp.where(kept_tokens(jnp.exp(scaled), options, search), scaled, -jnp.inf)
    return jnp.where(is_random & jnp.isfinite(logits), filtered, logits)


def _sample_with_noise(
    logits: jax.Array, options: RowOptions, positions: jax.Array, reduced: ReducedVocabulary | None = None
) -> jax.Array:
    """The highest of the logits plus Gumbel noise is a sample from their softmax."""
    if reduced is None:
        noise = _gumbel_noise(options, positions, logits.shape[1])
    else:
        noise = _gumbel_noise(options, positions, reduced.full_size)[:, reduced.token_ids]
    return argmax_or_nan(jnp.where(options.temperature[:, None] > 0, logits + noise, logits))


def kept_tokens(probs: jax.Array, options: RowOptions, search: ThresholdSearch) -> jax.Array:
    """Returns which tokens survive min_p, top_k and top_p, in that order. `probs` has a maximum of 1 in a row."""
    probs = jnp.where(probs >= options.min_p[:, None], probs, 0)
    probs = _keep_top(probs, options.top_k > 0, options.top_k, search, by_count=True)
    uses_top_p = (options.top_p < 1) & (options.temperature > 0)  # Padding has zeros for all options, top_p too.
    probs = _keep_top(probs, uses_top_p, options.top_p * probs.sum(1), search, by_count=False)
    return probs > 0


def _keep_top(
    probs: jax.Array, applies: jax.Array, target: jax.Array, search: ThresholdSearch, *, by_count: bool
) -> jax.Array:
    """Zeroes all but the fewest top tokens whose number, or sum, reaches a target. Ties stay, as does the top token.

    In place of a sort, a search finds the exact threshold, a few bits in each pass over the vocabulary.
    """
    shards = probs.reshape(len(probs), search.num_shards, -1)

    def find_next_bits(index: jax.Array, threshold: jax.Array) -> jax.Array:
        shift = _PROB_BITS - search.bits_per_pass * (index + 1)
        candidates = [threshold | (digit << shift) for digit in range(1, 2**search.bits_per_pass)]
        shard_totals = []
        for candidate in candidates:
            is_above = shards.view(jnp.int32) >= candidate[:, None, None]
            shard_totals.append(jnp.where(is_above, 1.0 if by_count else shards, 0).sum(2))
        # The sums cross the devices as one array. XLA would give several to NCCL, which ends the CUDA graph.
        totals = jnp.stack(shard_totals).sum(2)
        reaches_target = applies & (totals >= target) & (totals > 0)
        return jnp.where(reaches_target, jnp.stack(candidates), threshold).max(0)

    num_passes = jnp.where(applies.any(), search.num_bits // search.bits_per_pass, 0)
    threshold = lax.fori_loop(0, num_passes, find_next_bits, jnp.zeros(len(probs), jnp.int32))
    return jnp.where(probs.view(jnp.int32) >= threshold[:, None], probs, 0)


def _gumbel_noise(options: RowOptions, positions: jax.Array, vocab_size: int) -> jax.Array:
    """A token's noise depends on (seed, choice, position, token) alone: not on the batch, the padding or the mesh."""

    def one_row(seed: jax.Array, choice: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        key = jax.random.fold_in(key, choice)
        key = jax.random.fold_in(key, position)
        return jax.random.gumbel(key, (vocab_size,))

    return jax.vmap(one_row)(options.seed, options.choice, positions)


def _max_and_argmax(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Uses two reductions, because `argmax` across devices would be an all-gather. A tie goes to the first."""
    vocab_size = scores.shape[1]
    highest = scores.max(1)
    candidates = jnp.where(scores == highest[:, None], jnp.arange(vocab_size), vocab_size)
    return highest, candidates.min(1)


def argmax_or_nan(scores: jax.Array) -> jax.Array:
    highest, index = _max_and_argmax(jnp.where(jnp.isnan(scores), jnp.inf, scores))  # A collective may lose a NaN.
    return jnp.where(jnp.isfinite(highest), index, NOT_A_NUMBER)


def compute_logprobs(
    logits: jax.Array, tokens: jax.Array, num_top: jax.Array, max_top: int, wanted_ids: jax.Array | None = None
) -> jax.Array:
    """Returns, for each row, its token's rank and logprob, `max_top` tokens and their logprobs, as int32 words.

    Only the first `num_top` of the top tokens are found, one in each pass over the vocabulary. A row that has
    `wanted_ids`, which is [rows, ids], gets those in place of the top tokens.
    """
    num_rows, vocab_size = logits.shape
    ids = jnp.arange(vocab_size)
    log_total = jax.nn.logsumexp(logits, axis=1)
    token_logits = jnp.where(ids == tokens[:, None], logits, 0).sum(1)
    ranks = 1 + (logits > token_logits[:, None]).sum(1)

    def find_next(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        last_logit, last_id, top_ids, top_logprobs = state
        is_later_tie = (logits == last_logit[:, None]) & (ids > last_id[:, None])
        is_left = (logits < last_logit[:, None]) | is_later_tie
        wanted = jnp.full(num_rows, NO_TOKEN) if wanted_ids is None else wanted_ids[:, index]
        is_candidate = jnp.where(wanted[:, None] == NO_TOKEN, is_left, ids == wanted[:, None])
        logit, token = _max_and_argmax(jnp.where(is_candidate, logits, -jnp.inf))
        reported = jnp.where(logit == -jnp.inf, wanted, token)
        top_ids = top_ids.at[:, index].set(reported)
        top_logprobs = top_logprobs.at[:, index].set(logit - log_total)
        return logit, token, top_ids, top_logprobs

    start = (
        jnp.full(num_rows, jnp.inf),
        jnp.zeros(num_rows, jnp.int32),
        jnp.zeros((num_rows, max_top), jnp.int32),
        jnp.zeros((num_rows, max_top)),
    )
    _, _, top_ids, top_logprobs = lax.fori_loop(0, num_top, find_next, start)
    token_logprobs = token_logits - log_total
    columns = [ranks, token_logprobs.view(jnp.int32), top_ids, top_logprobs.view(jnp.int32)]
    return jnp.column_stack(columns)
