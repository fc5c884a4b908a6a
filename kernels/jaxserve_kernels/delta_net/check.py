"""Compares a delta-net backend with NumPy, on random inputs. This is the start-up self-test.

A backend lays out its states as it likes, so they are judged by the outputs of the steps that read them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve_kernels.delta_net.interface import (
    NO_STATE,
    UNIT_LENGTH_EPS,
    DeltaNetBackend,
    DeltaNetInputs,
    Segments,
    StatePool,
)
from jaxserve_kernels.delta_net.shapes import DeltaNetShape

EPS = 1e-6
# Errors are relative to 1 + |output|. A 16-bit result is rounded by up to 0.004 of that, and TF32 adds about as much.
TOLERANCES = {"float32": 2e-4, "bfloat16": 0.02, "float16": 0.02}


class Row(NamedTuple):
    source: int
    segments: Sequence[tuple[int, int]]  # A number of tokens and a destination for each.


# These are three steps. They have prompts with and without snapshots, tokens in place, and a row with two drafts.
STEPS = (
    [Row(NO_STATE, [(70, 1), (1, 2), (19, 3)]), Row(NO_STATE, [(1, 4)]), Row(NO_STATE, [(2, 5)])],
    [Row(3, [(1, 3)]), Row(4, [(1, 4), (1, 6), (1, 7)]), Row(1, [(5, 8)]), Row(1, [(1, 9)]), Row(5, [(17, 5)])],
    [Row(state, [(1, state)]) for state in range(2, 10)],
)


def random_inputs(shape: DeltaNetShape, dtype: str, num_tokens: int, seed: int) -> DeltaNetInputs:
    """Some heads forget within a token or two, and others keep nearly everything."""
    rng = np.random.default_rng(seed)
    heads = shape.key_heads, shape.group
    arrays: Any = (
        rng.standard_normal((num_tokens, shape.key_heads, shape.features)).astype(dtype),
        rng.standard_normal((num_tokens, shape.key_heads, 2, shape.group), np.float32),
        rng.normal(0, 0.5, (shape.key_heads, shape.channels, shape.conv_size)).astype(dtype),
        np.linspace(-5, 1, shape.value_heads, dtype=np.float32).reshape(heads),
        rng.standard_normal(heads, np.float32),
        rng.uniform(0.5, 1.5, shape.value_dim).astype(dtype),
    )
    return DeltaNetInputs._make(arrays)


def make_segments(rows: Sequence[Row], max_rows: int, max_segments: int) -> Segments:
    table = np.zeros((max_segments, 3), np.int32)
    row_sizes = np.zeros(max_rows + 1, np.int32)
    num_segments = 0
    for index, (source, segments) in enumerate(rows):
        for size, destination in segments:
            table[num_segments] = size, source, destination
            row_sizes[index + 1] += size
            num_segments += 1
            source = destination
    return Segments._make((row_sizes.cumsum(dtype=np.int32), *table.T))


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def run_layer(
    backend: DeltaNetBackend, shape: DeltaNetShape, inputs: DeltaNetInputs, pool: StatePool, segments: Segments
) -> tuple[jax.Array, StatePool]:
    return backend.run(inputs, pool, backend.plan(segments, tokens=len(inputs.qkvz)), shape=shape, eps=EPS)


def largest_error(
    backend: DeltaNetBackend,
    shape: DeltaNetShape,
    dtype: str,
    steps: Sequence[Sequence[Row]] = STEPS,
    num_tokens: int = 96,
) -> float:
    """Runs the steps on a pool that starts as NaN, so that a read of a state that was never written shows."""
    num_states = 1 + max(destination for rows in steps for row in rows for _, destination in row.segments)
    pool = StatePool(
        jnp.full((num_states, *shape.matrix_shape), jnp.nan), jnp.full((num_states, shape.tail_size), jnp.nan)
    )
    reference = _Reference(shape)
    errors = []
    for seed, rows in enumerate(steps):
        inputs = random_inputs(shape, dtype, num_tokens, seed)
        segments = make_segments(rows, max(map(len, steps)) + 1, num_states)
        actual, pool = run_layer(backend, shape, inputs, pool, segments)
        expected = reference.run(inputs, rows)
        errors.append((np.abs(np.asarray(actual, np.float64) - expected) / (1 + np.abs(expected))).max())
    return float(np.max(errors))


def disagreement(backend: DeltaNetBackend, shape: DeltaNetShape, dtype: str) -> str | None:
    """Returns how the backend differs from NumPy on the default device, or None. More heads would only take longer."""
    error = largest_error(backend, shape._replace(key_heads=min(shape.key_heads, 2)), dtype)
    if not error <= TOLERANCES[dtype]:  # NaN fails too.
        return f"its result is off by {error:.3g}, and {TOLERANCES[dtype]} is allowed"
    return None


class _Reference:
    """The formulas of `interface.py` in float64, one token at a time."""

    def __init__(self, shape: DeltaNetShape) -> None:
        self._shape = shape
        matrices = np.zeros((shape.key_heads, shape.group, shape.value_dim, shape.key_dim))
        window = np.zeros((shape.key_heads, shape.channels, shape.conv_size))
        self._states = {NO_STATE: (matrices, window)}

    def run(self, inputs: DeltaNetInputs, rows: Sequence[Row]) -> np.ndarray:
        shape = self._shape
        qkvz, ba, conv, log_rates, step_biases, norm_scale = (np.asarray(array, np.float64) for array in inputs)
        decays = np.exp(-np.exp(log_rates) * np.logaddexp(0, ba[:, :, 1] + step_biases))
        betas = _sigmoid(ba[:, :, 0])
        outputs = np.zeros((len(qkvz), shape.key_heads, shape.group, shape.value_dim))
        start = 0
        for source, segments in rows:
            matrices, window = self._states[source]
            for size, destination in segments:
                for token in range(start, start + size):
                    window = np.concatenate([window[..., 1:], qkvz[token, :, : shape.channels, None]], axis=2)
                    mixed = (window * conv).sum(2)
                    query, key, value = np.split(mixed * _sigmoid(mixed), [shape.key_dim, 2 * shape.key_dim], axis=1)
                    key = _to_unit_length(key)[:, None, None]
                    matrices = matrices * decays[token, ..., None, None]
                    error = value.reshape(outputs.shape[1:]) - (matrices * key).sum(3)
                    matrices = matrices + (betas[token, ..., None] * error)[..., None] * key
                    outputs[token] = (matrices * _to_unit_length(query)[:, None, None]).sum(3) / shape.key_dim**0.5
                self._states[destination] = matrices, window
                start += size

        gates = qkvz[..., shape.channels :].reshape(outputs.shape)
        normed = outputs / np.sqrt(np.square(outputs).mean(3, keepdims=True) + EPS)
        gated: np.ndarray = normed * norm_scale * gates * _sigmoid(gates)
        return gated.reshape(len(qkvz), shape.value_heads, shape.value_dim)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _to_unit_length(x: np.ndarray) -> np.ndarray:
    unit: np.ndarray = x / np.sqrt(np.square(x).sum(-1, keepdims=True) + UNIT_LENGTH_EPS)
    return unit
