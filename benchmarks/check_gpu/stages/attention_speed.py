"""Times one layer of attention: Pallas beside cuDNN and XLA, and Pallas with other tile sizes."""

import statistics
from functools import partial
from typing import Any, Literal, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from check_gpu.check import Check
from check_gpu.device import Device, open_device
from check_gpu.report import Figure
from check_gpu.timing import Program, time_programs
from jaxserve.layers import rope
from jaxserve.models.rope import RopeSpec
from jaxserve_kernels.attention import backends, fp8, paged
from jaxserve_kernels.attention.paged import AttentionBackend, AttentionShape, RaggedBatch
from jaxserve_sharding.gpus import GpuTuning

_PAGE = 16
_CALLS = 20


class AttentionCase(NamedTuple):
    """A batch of equal requests. With one new token each, it is decode."""

    requests: int
    new_tokens: int
    length: int
    kv_heads: int = 8
    group: int = 4
    dim: int = 128
    layers: int = 8  # Each has its own KV, so that none finds the last one's in L2.
    fp8: bool = False

    @property
    def phase(self) -> str:
        return "decode" if self.new_tokens == 1 else "prefill"

    @property
    def name(self) -> str:
        tokens = f"{self.new_tokens} of {self.length:,}" if 1 < self.new_tokens < self.length else f"{self.length:,}"
        name = f"{self.phase}, {self.requests} x {tokens} tokens, {self.kv_heads} x {self.group} heads"
        return f"{name}, fp8" if self.fp8 else name

    def rate(self, seconds: float | str) -> float | str:
        """Returns GB/s of KV read in decode, and TFLOP/s of causal attention in prefill."""
        if isinstance(seconds, str):
            return seconds
        kv_numbers = 2 * self.layers * self.requests * self.kv_heads * self.dim
        if self.phase == "decode":
            return (1 if self.fp8 else 2) * kv_numbers * self.length / seconds / 1e9
        visible_pairs = self.new_tokens * (self.length - self.new_tokens / 2)
        return 2 * kv_numbers * self.group * visible_pairs / seconds / 1e12


class Inputs(NamedTuple):
    qkv: jax.Array
    pools: list[jax.Array]
    rows: RaggedBatch
    kv_scales: jax.Array | None


CASES = [
    AttentionCase(32, 1, 2048),
    AttentionCase(1, 4096, 4096),
    AttentionCase(256, 1, 1024),
    AttentionCase(1, 1, 8192),
    AttentionCase(1, 1, 32768, kv_heads=1, group=16),
    AttentionCase(1, 64, 16384),
]
FP8_CASES = [AttentionCase(32, 1, 2048, fp8=True), AttentionCase(1, 4096, 4096, fp8=True)]
TILE_CHANGES: dict[str, list[dict[str, Any]]] = {
    "decode": [
        *({"decode_block": block, "decode_stages": stages} for block, stages in ((64, 3), (64, 4), (128, 2))),
        *({"decode_items_per_core": count} for count in (2, 3, 12)),
    ],
    "prefill": [
        *({"prefill_block": 64, "prefill_stages": stages} for stages in (2, 3, 4)),
        *({"prefill_items_per_core": count} for count in (1, 8)),
    ],
}
_TOY_CASES = [AttentionCase(1, 1, 80, 1, 2, 64, layers=1), AttentionCase(1, 16, 16, 1, 2, 64, layers=1)]


def compare(check: Check) -> None:
    device = open_device(check)
    dense_name: Literal["xla", "cudnn"] = "xla" if check.toy else "cudnn"
    for case in _TOY_CASES if check.toy else CASES + FP8_CASES:
        inputs = make_inputs(case, device.dtype)
        serving = "xla" if _why_no_pallas(case, device) else device.pallas
        programs = {name: paged_program(backends.load(name, device.target), inputs) for name in (serving, "xla")}
        if not case.fp8:
            programs[f"{dense_name}, unpaged"] = dense_program(dense_name, case, inputs)
        times = time_programs(programs, 1 if check.toy else _CALLS)

        rates = {name: case.rate(seconds) for name, seconds in times.items()}
        rate = rates.pop(serving)
        figure = Figure(rate, "GB/s" if case.phase == "decode" else "TFLOP/s", not isinstance(rate, str), beside=rates)
        if device.limits:
            figure.limit = device.limits.bandwidth if case.phase == "decode" else device.limits.teraflops
        check.record(f"{serving}, {case.name}", figure)


def sweep(check: Check) -> None:
    """Tries other tile sizes. A change is advised if it saves 2% in the geometric mean of its phase's cases."""
    device = open_device(check)
    cases = _TOY_CASES[:1] if check.toy else CASES
    if unsupported_reason := _why_no_pallas(cases[0], device):
        check.record("tile sizes", Figure(f"not run: {unsupported_reason}"))
        return
    best = GpuTuning(**{name: getattr(device.target.tuning, name) for name in GpuTuning._fields})
    for phase in dict.fromkeys(case.phase for case in cases):
        changes = TILE_CHANGES[phase][: 1 if check.toy else None]
        candidates = {", ".join(f"{key}={value}" for key, value in change.items()): change for change in changes}
        tiles = {name: best._replace(**change) for name, change in candidates.items()}
        ratios = [_time_ratios(check, device, case, best, tiles) for case in cases if case.phase == phase]
        means = {
            name: statistics.geometric_mean(each[name] for each in ratios)
            for name in tiles
            if all(name in each for each in ratios)
        }
        fastest = min(means, key=means.__getitem__, default=None)
        if fastest and means[fastest] < 0.98:
            best = tiles[fastest]
    check.record("the best tile sizes, for the GPU table", Figure(repr(best)))


def _time_ratios(
    check: Check, device: Device, case: AttentionCase, usual: GpuTuning, others: dict[str, GpuTuning]
) -> dict[str, float]:
    """Returns the time with each other set of sizes that works, over the time with the usual ones."""
    inputs = make_inputs(case, device.dtype)
    programs = {
        name: paged_program(backends.load(device.pallas, device.target._replace(tuning=tiles)), inputs)
        for name, tiles in ({"usual": usual} | others).items()
    }
    times = time_programs(programs, 1 if check.toy else _CALLS)
    base = times.pop("usual")
    if isinstance(base, str):
        raise RuntimeError(f"the usual sizes {base}")
    beside = {f"{name}:": each if isinstance(each, str) else each / case.layers * 1e6 for name, each in times.items()}
    check.record(case.name, Figure(base / case.layers * 1e6, "us", beside=beside))
    return {name: seconds / base for name, seconds in times.items() if not isinstance(seconds, str)}


def _why_no_pallas(case: AttentionCase, device: Device) -> str | None:
    shapes = AttentionShape(case.kv_heads, case.group, case.dim, _PAGE, device.dtype)
    return backends.unsupported_reason(device.pallas, shapes, device.target)


def make_inputs(case: AttentionCase, dtype: str) -> Inputs:
    """Makes a batch with shuffled pages, padded to the engine's smallest bucket."""
    num_pages = case.requests * case.length // _PAGE
    num_rows = max(case.requests, 8)
    num_tokens = max(case.requests * case.new_tokens, 8)
    keys = jax.random.split(jax.random.key(0), case.layers + 1)
    qkv = jax.random.normal(keys[0], (num_tokens, case.kv_heads, case.group + 2, case.dim), dtype)
    pools = [jax.random.normal(key, (1 + num_pages, case.kv_heads, 2, _PAGE, case.dim), dtype) for key in keys[1:]]
    kv_scales = jnp.ones(2) if case.fp8 else None
    if case.fp8:
        pools = [fp8.pack(pool, jnp.ones(())) for pool in pools]

    real = np.arange(num_rows) < case.requests
    page_table = 1 + np.random.default_rng(0).permutation(num_pages).reshape(case.requests, -1)
    fields = np.cumsum([0, *real * case.new_tokens]), real * case.length, np.arange(num_rows) * real, page_table
    return Inputs(qkv, pools, RaggedBatch(*(jnp.asarray(field, jnp.int32) for field in fields)), kv_scales)


def paged_program(attention: AttentionBackend, inputs: Inputs) -> Program:
    """Returns paged attention as a step runs it, with its plan, RoPE, and the merge of split contexts.

    The KV write is left out. The pools are not donated here, so XLA would copy them for it.
    """
    num_tokens, kv_heads, vectors_per_head, dim = inputs.qkv.shape
    in_fp8 = inputs.kv_scales is not None
    shapes = AttentionShape(kv_heads, vectors_per_head - 2, dim, _PAGE, inputs.qkv.dtype.name, in_fp8)
    # Without `jit`, Mosaic would lay out each layer's kernels anew.
    attend = jax.jit(partial(attention.attend, shapes=shapes, window=None, scale=dim**-0.5))

    def layers(given: Inputs) -> jax.Array:
        positions, pages = paged.locate(given.rows, num_tokens, _PAGE)
        rotation = rope.rotation(RopeSpec("default", theta=10_000), dim, positions)
        plan = attention.plan(given.rows, tokens=num_tokens, shapes=shapes, window=None)
        shared = paged.AttentionInputs(positions, pages, plan, rotation, given.kv_scales)
        qkv = given.qkv
        with mock.patch.object(paged, "write", lambda pool, *_: pool):
            for pool in given.pools:
                output, _ = attend(qkv, pool, shared)
                qkv += output[:, :, :1]
        return qkv

    return Program(layers, inputs)


def dense_program(implementation: Literal["xla", "cudnn"], case: AttentionCase, inputs: Inputs) -> Program:
    """Returns attention over contiguous keys and values, which is an easier task than over pages."""
    attend = partial(
        jax.nn.dot_product_attention, is_causal=case.new_tokens == case.length, implementation=implementation
    )

    def layers(given: Any) -> jax.Array:
        queries, contexts = given
        for keys, values in contexts:
            queries += attend(queries, keys, values)
        return queries

    queries = inputs.qkv[: case.requests * case.new_tokens, :, :-2]
    queries = queries.reshape(case.requests, case.new_tokens, -1, case.dim)
    shape = case.requests, case.length, case.kv_heads, case.dim
    contexts = [(pool[1:, :, 0].reshape(shape), pool[1:, :, 1].reshape(shape)) for pool in inputs.pools]
    return Program(layers, (queries, contexts))
