"""Picks each row's next token on the device.

The vocabulary stays split across the devices: everything here is elementwise or a reduction along it, so there is no
sort and no gather of logits. A filter runs only when some row of the batch asks for it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve.messages import NOT_A_NUMBER


class Options(NamedTuple):
    """Fields are [rows], and mean what those of `messages.Sampling` do."""

    temperature: jax.Array
    top_p: jax.Array
    min_p: jax.Array
    top_k: jax.Array
    seed: jax.Array  # [rows, 2]


def sample(logits: jax.Array, options: Options, positions: jax.Array) -> jax.Array:
    """logits are [rows, vocabulary]. A row whose logits hold NaN or +inf gives NOT_A_NUMBER."""
    random = options.temperature > 0

    def perturbed() -> jax.Array:
        scaled = (logits - logits.max(1, keepdims=True)) / jnp.where(random, options.temperature, 1)[:, None]
        scores = jnp.where(kept(jnp.exp(scaled), options), scaled + _gumbel(options.seed, positions, logits), -jnp.inf)
        return jnp.where(random[:, None] & jnp.isfinite(logits), scores, logits)

    return _best(lax.cond(random.any(), perturbed, lambda: logits))


def kept(odds: jax.Array, options: Options) -> jax.Array:
    """Which tokens survive min_p, top_k and top_p, in that order. odds are probabilities over the best one."""

    def top_k(odds: jax.Array) -> jax.Array:
        return _heaviest(odds, jnp.ones_like(odds), options.top_k.astype(jnp.float32), options.top_k > 0)

    def top_p(odds: jax.Array) -> jax.Array:
        return _heaviest(odds, odds, options.top_p * odds.sum(1), options.top_p < 1)

    odds = jnp.where(odds >= options.min_p[:, None], odds, 0)
    odds = lax.cond((options.top_k > 0).any(), top_k, lambda odds: odds, odds)
    return lax.cond((options.top_p < 1).any(), top_p, lambda odds: odds, odds) > 0


def _heaviest(odds: jax.Array, weights: jax.Array, target: jax.Array, wanted: jax.Array) -> jax.Array:
    """Zeroes all but the fewest best tokens whose weights reach `target`. Ties stay, and so does the best token.

    Floats from 0 to 1 order as their 30 low bits do, so the bar is found exactly, one bit in each pass.
    """
    bits = odds.view(jnp.int32)

    def raise_bar(index: jax.Array, bar: jax.Array) -> jax.Array:
        higher = bar | (1 << (29 - index))
        reached = jnp.where(bits >= higher[:, None], weights, 0).sum(1)
        return jnp.where(wanted & (reached >= target) & (reached > 0), higher, bar)

    bar = lax.fori_loop(0, 30, raise_bar, jnp.zeros(len(odds), jnp.int32))
    return jnp.where(bits >= bar[:, None], odds, 0)


def _gumbel(seeds: jax.Array, positions: jax.Array, logits: jax.Array) -> jax.Array:
    """A token's noise depends on (seed, position, token) alone: not on the batch, the padding or the mesh."""

    def one_row(seed: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.random.gumbel(key, logits.shape[1:])

    return jax.vmap(one_row)(seeds, positions)


def _best(scores: jax.Array) -> jax.Array:
    """The first highest score's index, by two reductions: across devices, argmax would be an all-gather."""
    vocabulary = scores.shape[1]
    scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)  # A reduction across devices may lose a NaN.
    peak = scores.max(1)
    first = jnp.where(scores == peak[:, None], jnp.arange(vocabulary), vocabulary).min(1)
    return jnp.where(jnp.isfinite(peak), first, NOT_A_NUMBER)
