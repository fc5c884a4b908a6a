"""Compares the Pallas delta-net kernels with NumPy, and times a layer beside XLA's version and the memory's limit."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from check_gpu.check import Check
from check_gpu.device import Device, open_device
from check_gpu.report import Figure
from check_gpu.timing import Program, time_programs
from jaxserve_kernels.delta_net import backends
from jaxserve_kernels.delta_net.check import EPS, TOLERANCES, Row, largest_error, make_segments, random_inputs
from jaxserve_kernels.delta_net.interface import DeltaNetBackend, DeltaNetInputs, Segments, StatePool
from jaxserve_kernels.delta_net.shapes import DeltaNetShape


class DeltaNetBatch(NamedTuple):
    rows: int
    tokens_per_row: int
    layers: int  # The pool is filled once for them all, which costs half of one layer's traffic.


SHAPES = {
    "Qwen3.5-27B": DeltaNetShape(key_heads=16, group=3, key_dim=128, value_dim=128, conv_size=4),
    "Qwen3.5-35B-A3B at -tp 2": DeltaNetShape(key_heads=8, group=2, key_dim=128, value_dim=128, conv_size=4),
}
BATCHES = [
    DeltaNetBatch(rows=1, tokens_per_row=1, layers=16),
    DeltaNetBatch(rows=128, tokens_per_row=1, layers=16),
    DeltaNetBatch(rows=1, tokens_per_row=1024, layers=4),
    DeltaNetBatch(rows=1, tokens_per_row=8192, layers=4),
]
_TOY_SHAPE = DeltaNetShape(key_heads=1, group=1, key_dim=64, value_dim=64, conv_size=4)
_TOY_STEPS = [[Row(0, [(3, 1)])], [Row(1, [(1, 1)])]]


def check_and_measure(check: Check) -> None:
    device = open_device(check)
    shapes = {"toy": _TOY_SHAPE} if check.toy else SHAPES
    first_name, first_shape = next(iter(shapes.items()))
    if reason := backends.unsupported_reason(
        device.pallas, shape=first_shape, dtype=device.dtype, target=device.target
    ):
        check.record("delta-net", Figure(f"not run: {reason}"))
        return
    kernels = backends.load(device.pallas, device.target)
    for name, shape in shapes.items():
        with check.attempt(name):
            size = (_TOY_STEPS, 8) if check.toy else ()
            error = largest_error(kernels, shape, device.dtype, *size)
            check.record_error(f"{name}: largest error", error, TOLERANCES[device.dtype])
    for batch in [DeltaNetBatch(1, 1, 1)] if check.toy else BATCHES:
        name = f"a layer of {first_name}, {batch.rows} x {batch.tokens_per_row} tokens"
        with check.attempt(name):
            check.record(name, _measure(check, device, first_shape, batch))


def make_inputs(shape: DeltaNetShape, batch: DeltaNetBatch, dtype: str) -> tuple[list[DeltaNetInputs], Segments]:
    """Each layer has arrays of its own, so that the compiler can share no work between them."""
    inputs = random_inputs(shape, dtype, batch.rows * batch.tokens_per_row, seed=0)
    rows = [Row(state, [(batch.tokens_per_row, state)]) for state in range(1, batch.rows + 1)]
    segments = make_segments(rows, batch.rows, batch.rows)
    return jax.tree.map(jnp.array, ([inputs] * batch.layers, segments))


def run_layers(
    backend: DeltaNetBackend, shape: DeltaNetShape, arguments: tuple[list[DeltaNetInputs], Segments]
) -> tuple[list[jax.Array], StatePool]:
    layers, segments = arguments
    num_entries = len(segments.sizes) + 1
    pool = StatePool(jnp.zeros((num_entries, *shape.matrix_shape)), jnp.zeros((num_entries, shape.tail_size)))
    plan = backend.plan(segments, tokens=len(layers[0].qkvz))
    outputs = []
    for inputs in layers:
        output, pool = backend.run(inputs, pool, plan, shape=shape, eps=EPS)
        outputs.append(output)
    return outputs, pool


def _measure(check: Check, device: Device, shape: DeltaNetShape, batch: DeltaNetBatch) -> Figure:
    """The limit is the time to read and write each state and each token once. One state fits in L2, and may beat it."""
    inputs = make_inputs(shape, batch, device.dtype)
    programs = {
        label: Program(partial(run_layers, backends.load(name, device.target), shape), inputs)
        for label, name in {"Pallas": device.pallas, "XLA": "xla"}.items()
    }
    times = time_programs(programs, 1 if check.toy else 5)
    micros = {name: each if isinstance(each, str) else each * 1e6 / batch.layers for name, each in times.items()}

    figure = Figure(micros["Pallas"], "us", ok=not isinstance(micros["Pallas"], str), beside={"XLA": micros["XLA"]})
    if device.limits:
        token_bytes = 2 * (shape.key_heads * shape.features + shape.value_heads * shape.value_dim)
        num_bytes = batch.rows * (2 * shape.state_bytes + batch.tokens_per_row * token_bytes)
        figure.limit = num_bytes / device.limits.bandwidth / 1e3
    return figure
