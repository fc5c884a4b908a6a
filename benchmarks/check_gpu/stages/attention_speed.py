"""Times one layer of attention: Pallas beside cuDNN and XLA, and Pallas with other tile sizes."""

import statistics
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from check_gpu.check import Check
from check_gpu.device import Device, open_device
from check_gpu.report import Figure
from check_gpu.timing import Program, time_programs
from jaxserve_kernels.attention import backends
from jaxserve_kernels.attention.paged import AttentionBackend, AttentionShape, RaggedBatch
from jaxserve_sharding.gpus import KernelTileSizes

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

    @property
    def phase(self) -> str:
        return "decode" if self.new_tokens == 1 else "prefill"

    @property
    def name(self) -> str:
        return f"{self.phase}, {self.requests} x {self.length:,} tokens, {self.kv_heads} x {self.group} heads"

    def rate(self, seconds: float | str) -> float | str:
        """Returns GB/s of KV read in decode, and TFLOP/s of causal attention in prefill."""
        if isinstance(seconds, str):
            return seconds
        kv_numbers = 2 * self.layers * self.requests * self.kv_heads * self.dim
        if self.phase == "decode":
            return 2 * kv_numbers * self.length / seconds / 1e9
        visible_pairs = self.new_tokens * (self.length - self.new_tokens / 2)
        return 2 * kv_numbers * self.group * visible_pairs / seconds / 1e12


class Inputs(NamedTuple):
    queries: jax.Array
    pools: list[jax.Array]
    rows: RaggedBatch


CASES = [
    AttentionCase(32, 1, 2048),
    AttentionCase(1, 4096, 4096),
    AttentionCase(256, 1, 1024),
    AttentionCase(1, 1, 8192),
    AttentionCase(1, 1, 32768, kv_heads=1, group=16),
]
TILE_CHANGES: dict[str, list[dict[str, int]]] = {
    "decode": [
        *({"decode_block": block, "decode_stages": stages} for block, stages in ((64, 3), (64, 4), (128, 2))),
        *({"decode_items_per_core": count} for count in (2, 3, 12)),
    ],
    "prefill": [{"prefill_block": 64, "prefill_stages": stages} for stages in (2, 3, 4)],
}
_TOY_CASES = [AttentionCase(1, 1, 80, 1, 2, 64, layers=1), AttentionCase(1, 16, 16, 1, 2, 64, layers=1)]


def compare(check: Check) -> None:
    device = open_device(check)
    dense_name: Literal["xla", "cudnn"] = "xla" if check.toy else "cudnn"
    for case in _TOY_CASES if check.toy else CASES:
        inputs = make_inputs(case, device.dtype)
        serving = "xla" if _why_no_pallas(case, device) else device.pallas
        programs = {name: paged_program(backends.load(name, device.target), inputs) for name in (serving, "xla")}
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
    best = KernelTileSizes(**{name: getattr(device.target.tuning, name) for name in KernelTileSizes._fields})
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
    check: Check, device: Device, case: AttentionCase, usual: KernelTileSizes, others: dict[str, KernelTileSizes]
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
    queries = jax.random.normal(keys[0], (num_tokens, case.kv_heads, case.group, case.dim), dtype)
    pools = [jax.random.normal(key, (num_pages, case.kv_heads, 2, _PAGE, case.dim), dtype) for key in keys[1:]]

    real = np.arange(num_rows) < case.requests
    page_table = np.random.default_rng(0).permutation(num_pages).reshape(case.requests, -1)
    fields = np.cumsum([0, *real * case.new_tokens]), real * case.length, np.arange(num_rows) * real, page_table
    return Inputs(queries, pools, RaggedBatch(*(jnp.asarray(field, jnp.int32) for field in fields)))


def paged_program(attention: AttentionBackend, inputs: Inputs) -> Program:
    """Returns paged attention as a step runs it, with its plan and the merge of split contexts."""
    tokens, kv_heads, group, dim = inputs.queries.shape
    shapes = AttentionShape(kv_heads, group, dim, _PAGE, inputs.queries.dtype.name)
    attend = jax.jit(partial(attention.attend, window=None))  # Or Mosaic would lay out each layer's kernels anew.

    def layers(given: Inputs) -> jax.Array:
        plan = attention.plan(given.rows, tokens=tokens, shapes=shapes, window=None)
        queries = given.queries
        for pool in given.pools:
            queries += attend(queries, pool, plan)
        return queries

    return Program(layers, inputs)


def dense_program(implementation: Literal["xla", "cudnn"], case: AttentionCase, inputs: Inputs) -> Program:
    """Returns attention over contiguous keys and values, which is an easier task than over pages."""
    attend = partial(jax.nn.dot_product_attention, is_causal=case.phase == "prefill", implementation=implementation)

    def layers(given: Any) -> jax.Array:
        queries, contexts = given
        for keys, values in contexts:
            queries += attend(queries, keys, values)
        return queries

    queries = inputs.queries[: case.requests * case.new_tokens].reshape(case.requests, case.new_tokens, -1, case.dim)
    shape = case.requests, case.length, case.kv_heads, case.dim
    contexts = [(pool[:, :, 0].reshape(shape), pool[:, :, 1].reshape(shape)) for pool in inputs.pools]
    return Program(layers, (queries, contexts))
