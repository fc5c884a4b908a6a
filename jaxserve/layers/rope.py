"""Rotary position embeddings, with the scalings that stretch them over a longer context."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.models.spec import Rope

Rotation = tuple[jax.Array, jax.Array]  # Cosines and sines, [tokens, dim / 2].


def frequencies(rope: Rope, dim: int) -> np.ndarray:
    """Radians a position, for each pair of dimensions."""
    pair = np.arange(dim // 2)
    plain = rope.theta ** (-2 * pair / dim)
    if rope.kind == "llama3":
        turns = rope.original_length * plain / (2 * math.pi)
        stretched = np.clip((rope.fast_turns - turns) / (rope.fast_turns - rope.slow_turns), 0, 1)
    elif rope.kind == "yarn":
        low, high = (
            dim / 2 * math.log(rope.original_length / (2 * math.pi * turns), rope.theta)
            for turns in (rope.fast_turns, rope.slow_turns)
        )
        if rope.round_blend:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, dim - 1)
        stretched = np.clip((pair - low) / (high - low or 1e-3), 0, 1)
    else:
        stretched = np.ones(len(pair))  # The default kind has a factor of 1.
    return (plain * (1 - stretched + stretched / rope.factor)).astype(np.float32)


def rotation(rope: Rope, dim: int, positions: jax.Array) -> Rotation:
    angles = positions[:, None].astype(jnp.float32) * frequencies(rope, dim)
    # The barrier keeps XLA from fusing the trigonometry into every layer's rotation.
    return jax.lax.optimization_barrier((jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude))


def rotate(x: jax.Array, by: Rotation) -> jax.Array:
    """x is [tokens, ..., dim]. Dimension i pairs with i + dim / 2."""
    cos, sin = (jnp.expand_dims(part, range(1, x.ndim - 1)) for part in by)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
