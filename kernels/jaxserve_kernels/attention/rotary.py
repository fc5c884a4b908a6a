"""Applies rotary position embeddings (RoPE) to queries and keys."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Rotation(NamedTuple):
    cos: jax.Array  # [tokens, dim / 2], in float32.
    sin: jax.Array


def rotate(x: jax.Array, by: Rotation | None) -> jax.Array:
    """x is [tokens, ..., dim]. Dimension i pairs with dimension i + dim / 2."""
    if by is None:
        return x
    head_axes = range(1, x.ndim - 1)
    cos = jnp.expand_dims(by.cos, head_axes)
    sin = jnp.expand_dims(by.sin, head_axes)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate(rotate_halves(first, second, cos, sin), axis=-1)


def rotate_halves(first: jax.Array, second: jax.Array, cos: jax.Array, sin: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Computes in float32, and rounds once."""
    dtype = first.dtype
    first = first.astype(jnp.float32)
    second = second.astype(jnp.float32)
    return (first * cos - second * sin).astype(dtype), (second * cos + first * sin).astype(dtype)
