"""Picks each row's next token on the device, in vLLM's order, and scores tokens.

The vocabulary stays split across the devices: everything here is elementwise or a reduction along it, so there is no
sort and no gather of logits. Each stage runs only when some row of the batch asks for it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve.engine.runner.packing import EARLY, IN_PROMPT, ONCE_IN_OUTPUT
from jaxserve.engine.scheduler.step import NO_DRAFT
from jaxserve.ipc.messages import NOT_A_NUMBER


class Options(NamedTuple):
    """Fields are [rows], and mean what those of `messages.Sampling` do."""

    temperature: jax.Array
    top_p: jax.Array
    min_p: jax.Array
    repetition_penalty: jax.Array
    frequency_penalty: jax.Array
    presence_penalty: jax.Array
    top_k: jax.Array
    choice: jax.Array
    adjusts: jax.Array
    min_length: jax.Array  # The first position that may hold one of the early ids.
    logprobs: jax.Array  # One more than the count of best tokens to report; 0 for no score at all.
    adapter: jax.Array  # Its slot, counted from 1. Only the forward pass reads it.
    guided: jax.Array  # It has a grammar.
    seed: jax.Array  # [rows, 2]


def adjust(logits: jax.Array, history: jax.Array, bias: jax.Array, options: Options, positions: jax.Array) -> jax.Array:
    """Applies min_tokens, logit_bias and the penalties. history and bias are as the logits: [rows, vocabulary]."""
    early = (history & EARLY > 0) & (positions < options.min_length)[:, None]
    changed = jnp.where(early, -jnp.inf, logits) + bias
    counts = history // ONCE_IN_OUTPUT
    repetition = jnp.where((history & IN_PROMPT > 0) | (counts > 0), options.repetition_penalty[:, None], 1)
    changed = jnp.where(changed > 0, changed / repetition, changed * repetition)
    changed -= options.frequency_penalty[:, None] * counts + options.presence_penalty[:, None] * (counts > 0)
    return jnp.where(options.adjusts[:, None] > 0, changed, logits)  # Other rows have some earlier request's history.


def with_drafts(history: jax.Array, slots: jax.Array, drafts: jax.Array) -> jax.Array:
    """Each draw's history as it will be if the drafts before it are right."""
    guessed = (drafts[:, None] == jnp.arange(history.shape[1])).astype(jnp.float32)
    return history + ONCE_IN_OUTPUT * (_so_far(slots).astype(jnp.float32) @ guessed).astype(jnp.int32)


def confirmed(tokens: jax.Array, slots: jax.Array, drafts: jax.Array) -> jax.Array:
    """Which draws follow no wrong draft."""
    wrong = (drafts != NO_DRAFT) & (drafts != jnp.roll(tokens, 1))
    return ~(_so_far(slots) & wrong).any(1)


def _so_far(slots: jax.Array) -> jax.Array:
    """[draws, draws]: whether the second is of the same request as the first, and not after it."""
    return jnp.tril(slots[:, None] == slots)


def sample(logits: jax.Array, options: Options, positions: jax.Array) -> jax.Array:
    """logits are [rows, vocabulary]. A row whose logits hold NaN or +inf gives NOT_A_NUMBER."""
    random = options.temperature > 0

    def draw() -> jax.Array:
        scaled = (logits - logits.max(1, keepdims=True)) / jnp.where(random, options.temperature, 1)[:, None]
        scores = jnp.where(kept(jnp.exp(scaled), options), scaled + _gumbel(options, positions, logits), -jnp.inf)
        return _best(jnp.where(random[:, None] & jnp.isfinite(logits), scores, logits))

    return lax.cond(random.any(), draw, lambda: _best(logits))


def kept(odds: jax.Array, options: Options) -> jax.Array:
    """Which tokens survive min_p, top_k and top_p, in that order. odds are probabilities over the best one."""
    odds = jnp.where(odds >= options.min_p[:, None], odds, 0)
    odds = _heaviest(odds, options.top_k > 0, lambda odds: (jnp.ones_like(odds), options.top_k))
    cuts = (options.top_p < 1) & (options.temperature > 0)  # The options of padding are all zeros, top_p too.
    return _heaviest(odds, cuts, lambda odds: (odds, options.top_p * odds.sum(1))) > 0


def _heaviest(
    odds: jax.Array, wanted: jax.Array, weigh: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
) -> jax.Array:
    """Zeroes all but the fewest best tokens whose weights reach a target. Ties stay, and so does the best token.

    Floats from 0 to 1 order as their 30 low bits do, so the bar is found exactly, one bit in each pass.
    """
    no_bar = jnp.zeros(len(odds), jnp.int32)

    def find_bar() -> jax.Array:
        def raise_bar(index: jax.Array, bar: jax.Array) -> jax.Array:
            higher = bar | (1 << (29 - index))
            reached = jnp.where(odds.view(jnp.int32) >= higher[:, None], weights, 0).sum(1)
            return jnp.where(wanted & (reached >= target) & (reached > 0), higher, bar)

        weights, target = weigh(odds)
        return lax.fori_loop(0, 30, raise_bar, no_bar)

    return jnp.where(odds.view(jnp.int32) >= lax.cond(wanted.any(), find_bar, lambda: no_bar)[:, None], odds, 0)


def _gumbel(options: Options, positions: jax.Array, logits: jax.Array) -> jax.Array:
    """A token's noise depends on (seed, choice, position, token) alone: not on the batch, the padding or the mesh."""

    def one_row(seed: jax.Array, choice: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), choice)
        return jax.random.gumbel(jax.random.fold_in(key, position), logits.shape[1:])

    return jax.vmap(one_row)(options.seed, options.choice, positions)


def _first_peak(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The highest score and its first index, by two reductions: across devices, argmax would be an all-gather."""
    vocabulary, peak = scores.shape[1], scores.max(1)
    return peak, jnp.where(scores == peak[:, None], jnp.arange(vocabulary), vocabulary).min(1)


def _best(scores: jax.Array) -> jax.Array:
    peak, index = _first_peak(jnp.where(jnp.isnan(scores), jnp.inf, scores))  # A collective may lose a NaN.
    return jnp.where(jnp.isfinite(peak), index, NOT_A_NUMBER)


def score(logits: jax.Array, tokens: jax.Array, count: jax.Array, width: int) -> jax.Array:
    """For each row: its token's rank and logprob, `width` best tokens, and their logprobs, all as int32 words.

    Only the first `count` of the best are found, one in each pass.
    """
    ids = jnp.arange(logits.shape[1])
    total = jax.nn.logsumexp(logits, axis=1)
    own = jnp.where(ids == tokens[:, None], logits, 0).sum(1)
    rank = 1 + (logits > own[:, None]).sum(1)

    def find_next(index: jax.Array, found: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, token, top_ids, best = found
        left = (logits < peak[:, None]) | ((logits == peak[:, None]) & (ids > token[:, None]))
        peak, token = _first_peak(jnp.where(left, logits, -jnp.inf))
        return peak, token, top_ids.at[:, index].set(token), best.at[:, index].set(peak - total)

    rows = len(logits)
    none = jnp.full(rows, jnp.inf), jnp.zeros(rows, jnp.int32), jnp.zeros((rows, width), jnp.int32)
    *_, top_ids, best = lax.fori_loop(0, count, find_next, (*none, jnp.zeros((rows, width))))
    return jnp.column_stack([rank, (own - total).view(jnp.int32), top_ids, best.view(jnp.int32)])
