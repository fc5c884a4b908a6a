"""Compares the Pallas and XLA versions of paged attention with dense attention in NumPy."""

from typing import NamedTuple

import jax
import numpy as np

from check_gpu.check import Check
from check_gpu.device import Device, open_device
from check_gpu.report import Figure
from jaxserve_kernels.attention import backends
from jaxserve_kernels.attention import check as reference
from jaxserve_kernels.attention.paged import AttentionShape

_TOLERANCES = {"float16": 3e-3, "bfloat16": 2e-2}  # What rounding a result of up to 4, and its weights, can cost.
_RUNS = 50  # A race shows only now and then.


class Batch(NamedTuple):
    name: str
    shapes: AttentionShape
    spans: list[tuple[int, int]]  # For each request, its new tokens and its length.
    tokens: int
    window: int | None = None
    rows: int = 8
    max_drafts: int = 0


_EDGES = [(1, length) for length in (1, 15, 16, 17, 64, 65, 129, 5000)]
_MIXED = [(1, 3000), (700, 700), (1, 1), (333, 2500), (2, 130), (1, 257)]
_DRAFTED = [(4, 5000), (1, 64), (4, 66), (2, 17), (3, 3), (4, 1025)]
_LLAMA = AttentionShape(kv_heads=8, group=4, dim=128, page_size=16, dtype="bfloat16")

LLAMA_BATCHES = [
    Batch("decode at the edges of pages", _LLAMA, _EDGES, 8),
    Batch("prompts and decode, more tiles than SMs", _LLAMA, _MIXED, 1100),
    Batch("162 streams and a prompt", _LLAMA, [*_EDGES[:-1] * 23, (1, 20000), (50, 50)], 256, rows=256),
    Batch("short chunks on long prefixes", _LLAMA, [(30, 9000), (1, 700), (90, 4000)], 128),
    Batch("an fp8 KV cache", _LLAMA._replace(fp8=True), _MIXED, 1100),
    Batch("rows with 3 drafts", _LLAMA, _DRAFTED, 32, max_drafts=3),
    Batch("rows with 9 drafts, and a prompt", _LLAMA, [*_DRAFTED, (10, 900), (50, 200)], 96, max_drafts=9),
]
OTHER_BATCHES = [
    Batch("float16", AttentionShape(2, 4, 128, 16, "float16"), _EDGES, 8),
    Batch("32,768 tokens on one KV head", AttentionShape(1, 16, 128, 16, "bfloat16"), [(1, 32768)], 8),
    Batch("heads of 64, pages of 32, a window", AttentionShape(3, 3, 64, 32, "float16"), _MIXED, 1100, window=500),
    Batch("pages of 128, a window", AttentionShape(1, 8, 128, 128, "float16"), _MIXED, 2048, window=2048),
    Batch("no grouping, a short window", AttentionShape(2, 1, 64, 16, "bfloat16"), _EDGES, 16, window=20),
    Batch("fp8, heads of 64, a window", AttentionShape(2, 6, 64, 16, "float16", fp8=True), _MIXED, 1100, window=500),
]
# These are the shapes of gpt-oss, Phi-3-mini, Gemma 3 12B and Gemma 4's full layers.
NEWER_BATCHES = [
    Batch("sinks, a window", AttentionShape(2, 8, 64, 16, "bfloat16", sinks=True), _MIXED, 1100, window=128),
    Batch("heads of 96", AttentionShape(4, 1, 96, 16, "bfloat16"), _MIXED, 1100),
    Batch("fp8, heads of 96", AttentionShape(4, 1, 96, 16, "bfloat16", fp8=True), _MIXED, 1100),
    Batch("heads of 256, a window", AttentionShape(2, 2, 256, 16, "bfloat16"), _MIXED, 1100, window=1024),
    Batch("fp8, heads of 256", AttentionShape(2, 2, 256, 16, "bfloat16", fp8=True), _MIXED, 1100),
    Batch("heads of 512", AttentionShape(1, 8, 512, 16, "bfloat16"), _MIXED, 1100),
]
_TOY_BATCH = Batch("toy", AttentionShape(1, 2, 64, 16, "float16"), [(1, 17), (1, 70)], 8)


def llama_shapes(check: Check) -> None:
    _compare_all(check, [_TOY_BATCH] if check.toy else LLAMA_BATCHES)


def other_shapes(check: Check) -> None:
    _compare_all(check, [_TOY_BATCH._replace(window=20)] if check.toy else OTHER_BATCHES)


def newer_shapes(check: Check) -> None:
    toy = _TOY_BATCH._replace(shapes=_TOY_BATCH.shapes._replace(sinks=True))
    _compare_all(check, [toy] if check.toy else NEWER_BATCHES)


def _compare_all(check: Check, batches: list[Batch]) -> None:
    device = open_device(check)
    for batch in batches:
        if device.dtype == "float16":  # A V100 has no bfloat16.
            batch = batch._replace(shapes=batch.shapes._replace(dtype="float16"))
        _compare(check, device, batch)


def _compare(check: Check, device: Device, batch: Batch) -> None:
    inputs = reference.random_batch(
        batch.shapes, batch.spans, tokens=batch.tokens, rows=batch.rows, window=batch.window
    )
    wanted = reference.dense(*inputs, batch.shapes, batch.window)
    arrays = jax.device_put(reference.layer_arrays(*inputs, batch.shapes))
    for backend in ("xla", device.pallas):
        name = f"{backend}, {batch.name}: largest error"
        if unsupported_reason := backends.unsupported_reason(backend, batch.shapes, device.target):
            check.record(name, Figure(f"not run: {unsupported_reason}"))
            continue
        with check.attempt(name):
            attention = backends.load(backend, device.target._replace(max_drafts=batch.max_drafts))
            errors = []
            for _ in range(1 if check.toy else _RUNS):
                result = np.asarray(reference.run_layer(attention, arrays, batch.window)[0], np.float32)
                errors.append(np.abs(result - wanted).max())
            check.record_error(name, float(np.max(errors)), _TOLERANCES[batch.shapes.dtype])
