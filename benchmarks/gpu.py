"""Measures the kernels and the engine on one GPU, as shares of its limits, and sweeps the kernels' sizes.

It needs no network, and is sized for ten minutes. `--toy` runs the same code on a CPU, where its figures mean nothing.
"""

import argparse
import itertools
import logging
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.9")

import jax
import jax.numpy as jnp
import numpy as np
from gpu_products import products

from jaxserve.checkpoint.hf_config import read_architecture
from jaxserve.config import Config
from jaxserve.engine import devices
from jaxserve.engine.batch import Limits
from jaxserve.engine.loop import Engine
from jaxserve.engine.startup import start_engine
from jaxserve.messages import Add, Sampling, Start
from jaxserve.supervisor.environment import INTERPRETER_ENVIRONMENT
from jaxserve_kernels.attention import backends
from jaxserve_kernels.attention.paged import Attention, Rows, Shapes
from jaxserve_sharding import gpus

CHECKPOINTS = Path(__file__).parents[1] / "tests" / "checkpoints"
PAGE = 16


class Case(NamedTuple):
    """Rows that are alike. One new token each is decode."""

    rows: int
    new: int
    length: int
    kv_heads: int = 8
    group: int = 4
    dim: int = 128

    @property
    def phase(self) -> str:
        return "decode" if self.new == 1 else "prefill"

    @property
    def kv_bytes(self) -> int:
        return self.rows * self.length * self.kv_heads * self.dim * 4

    def share(self, seconds: float, gpu: gpus.Gpu) -> str:
        if self.new == 1:
            rate, limit, unit = self.kv_bytes / seconds / 1e9, gpu.bandwidth, "GB/s"
        else:
            pairs = self.rows * self.new * (self.length - self.new / 2) * self.kv_heads * self.group
            rate, limit, unit = 4 * pairs * self.dim / seconds / 1e12, gpu.teraflops, "TFLOP/s"
        return f"{seconds * 1e6:.0f} us, {rate:.0f} {unit}, {rate / limit:.0%}"


class Scale(NamedTuple):
    cases: list[Case]
    sweep: list[dict[str, int]]  # Changes to the table's sizes.
    layers: int  # Each has its own KV, so that none finds the last one's in L2.
    rounds: int
    model: str
    streams: tuple[int, ...]
    context: int
    prompt: int


FULL = Scale(
    [Case(1, 1, 32768, 1, 16), Case(1, 1, 8192), Case(32, 1, 2048), Case(256, 1, 1024), Case(1, 4096, 4096)],
    [
        *({"decode_block": block, "decode_stages": stages} for block, stages in ((64, 3), (64, 4), (128, 2))),
        *({"decode_items_per_core": count} for count in (2, 3, 12)),
        *({"prefill_block": 64, "prefill_stages": stages} for stages in (2, 3, 4)),
    ],
    *(8, 20, "llama-3.1-8b-shape", (1, 32, 256), 512, 8192),
)
TOY = Scale(
    [Case(1, 1, 80, 1, 2, 64), Case(1, 16, 16, 1, 2, 64)], [{"decode_stages": 3}], 1, 1, "llama3-tiny", (1, 2), 8, 16
)

Job = tuple[Any, tuple[Any, ...]]  # A lowered program, and its arguments.


class Bench:
    def __init__(self, case: Case, scale: Scale, dtype: str) -> None:
        self._case, self._shapes = case, Shapes(case.kv_heads, case.group, case.dim, PAGE, dtype)
        pages, slots = case.rows * case.length // PAGE, max(case.rows, 8)
        self._tokens, keys = max(case.rows * case.new, 8), jax.random.split(jax.random.key(0), scale.layers)
        self._queries = jax.random.normal(keys[0], (self._tokens, case.kv_heads, case.group, case.dim), dtype)
        self._pools = [jax.random.normal(key, (pages, case.kv_heads, 2, PAGE, case.dim), dtype) for key in keys]
        real = np.arange(slots) < case.rows
        table = np.random.default_rng(0).permutation(pages).reshape(case.rows, -1)
        fields = np.cumsum([0, *real * case.new]), real * case.length, np.arange(slots) * real, table
        self._rows = Rows(*(jnp.asarray(field, jnp.int32) for field in fields))

    def paged(self, attention: Attention) -> Job:
        """With the plan, the merge and the rest that a step needs around the kernels."""

        def layers(queries: jax.Array, pools: list[jax.Array], rows: Rows) -> jax.Array:
            plan = attention.plan(rows, tokens=self._tokens, shapes=self._shapes, window=None)
            attend = jax.jit(partial(attention.attend, window=None))  # Or Mosaic would lay out each layer's kernels.
            for pool in pools:
                queries = queries + attend(queries, pool, plan)
            return queries

        arguments = self._queries, self._pools, self._rows
        return jax.jit(layers).lower(*arguments), arguments

    def alone(self, attention: Any) -> Job:
        """The one Pallas kernel."""
        plan = jax.jit(partial(attention.plan, tokens=self._tokens, shapes=self._shapes, window=None))(self._rows)
        kernel = jax.jit(partial(getattr(attention, self._case.phase), group=self._case.group, window=None))
        arguments = attention.lines(self._queries), self._pools, plan
        return jax.jit(lambda lines, pools, plan: [kernel(lines, pool, plan) for pool in pools]).lower(
            *arguments
        ), arguments

    def dense(self, implementation: Any) -> Job:
        """On keys and values that lie in one piece, which is the easier task."""
        case = self._case

        def layers(queries: jax.Array, contexts: list[list[jax.Array]]) -> jax.Array:
            for context in contexts:
                attend = partial(jax.nn.dot_product_attention, is_causal=case.new > 1, implementation=implementation)
                queries = queries + attend(queries, *context)
            return queries

        queries = self._queries[: case.rows * case.new].reshape(case.rows, case.new, -1, case.dim)
        shape = case.rows, case.length, case.kv_heads, case.dim
        arguments = queries, [[pool[:, :, which].reshape(shape) for which in (0, 1)] for pool in self._pools]
        return jax.jit(layers).lower(*arguments), arguments


def time_all(makers: dict[Any, Callable[[], Job]], scale: Scale) -> dict[Any, float | str]:
    """Seconds for one layer, or why not. They compile side by side, and then run one at a time."""

    def prepare(make: Callable[[], Job]) -> Callable[[], jax.Array]:
        lowered, arguments = make()
        return partial(lowered.compile(), *arguments)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
        prepared = {name: threads.submit(prepare, make) for name, make in makers.items()}
    times: dict[Any, float | str] = {}
    for name, job in prepared.items():
        try:
            run, samples = job.result(), []
            for _ in range(min(scale.rounds, 4)):
                start = time.perf_counter()
                jax.block_until_ready([run() for _ in range(scale.rounds)])
                samples.append((time.perf_counter() - start) / scale.rounds / scale.layers)
            times[name] = statistics.median(samples[1:] or samples)
        except Exception as error:  # Such as a size that overflows shared memory. The others are still of use.
            times[name] = f"failed: {' '.join(str(error).split())[:60]}"
    return times


def kernels(scale: Scale, target: backends.Target, gpu: gpus.Gpu, dtype: str, toy: bool) -> Iterator[str]:
    tiles, name = gpus.Tiles(*target.tuning), "pallas-interpret" if toy else "pallas"
    ratios: dict[gpus.Tiles, list[float]] = {tiles._replace(**change): [] for change in scale.sweep}
    ratios.pop(tiles, None)

    def changed(other: gpus.Tiles) -> dict[str, int]:
        return {field: value for field, value in other._asdict().items() if value != getattr(tiles, field)}

    yield "| attention, one layer | Pallas kernel alone | with its plan and merge | cuDNN, unpaged | XLA |"
    yield "| --- | --- | --- | --- | --- |"
    for case in scale.cases:
        bench = Bench(case, scale, dtype)
        makers: dict[Any, Callable[[], Job]] = {
            "alone": partial(bench.alone, backends.load(name, target)),
            "pallas": partial(bench.paged, backends.load(name, target)),
            "cudnn": partial(bench.dense, "xla" if toy else "cudnn"),
            "xla": partial(bench.paged, backends.load("xla", target)),
        }
        for other in ratios:
            if case.phase in min(changed(other)):
                makers[other] = partial(bench.paged, backends.load(name, target._replace(tuning=other)))
        times = time_all(makers, scale)
        cells = [each if isinstance(each, str) else case.share(each, gpu) for each in list(times.values())[:4]]
        yield f"| {case.phase}: {case.rows} x {case.length}, {case.kv_heads} KV heads | {' | '.join(cells)} |"
        for change in ratios.keys() & times.keys():
            own, base = times[change], times["pallas"]
            ratios[change].append(np.inf if isinstance(own, str) or isinstance(base, str) else own / base)

    yield "\n| sizes changed | time over the table's, in each case |\n| --- | --- |"
    for other, each in ratios.items():
        yield f"| {changed(other)} | {', '.join(f'{ratio:.2f}' for ratio in each)} |"
    means, best = {other: np.exp(np.log(each).mean()) for other, each in ratios.items()}, tiles
    for phase in ("decode", "prefill"):
        if gains := [other for other in ratios if phase in min(changed(other)) and means[other] < 0.98]:
            best = best._replace(**changed(min(gains, key=means.__getitem__)))
    yield f"\nThe best for {gpu.name}, to go in gpus.py: {best}\n"


def whole_engine(scale: Scale, config: Config, gpu: gpus.Gpu) -> Iterator[str]:
    model, ids, rng = read_architecture(CHECKPOINTS / scale.model), itertools.count(), np.random.default_rng(0)
    sizes = sorted({max(count, 8) for count in scale.streams} | {scale.prompt})
    with mock.patch.object(Limits, "_buckets", lambda _, most: [*(size for size in sizes if size < most), most]):
        engine, ready = start_engine(Start(config, model, "", {}), lambda _: None)
    streamed = ready.weight_bytes - (0 if model.tied_embeddings else 2 * model.vocab * model.embed)
    kv_a_token = ready.kv_bytes / ready.kv_tokens

    def begin(engine: Engine, count: int, length: int, most: int, sampling: Sampling) -> None:
        """Returns once each has its first token."""
        waiting = {next(ids) for _ in range(count)}
        for key in waiting:
            engine.scheduler.add(
                Add(key, rng.integers(model.vocab, size=length).tolist(), [], most, frozenset(), sampling)
            )
        while waiting:
            waiting -= set(engine.turn().ids)

    def finish() -> None:
        while not engine.idle:
            engine.turn()

    yield f"| {scale.model}, {ready.attention_backend} attention | tokens/s | a step | of the limit |"
    yield "| --- | --- | --- | --- |"

    def line(label: str, tokens: float, seconds: float, least: float) -> str:
        return f"| {label} | {tokens / seconds:.0f} | {seconds * 1e3:.1f} ms | {least / seconds:.0%} |"

    for count, sampling in itertools.product(scale.streams, (Sampling(), Sampling(temperature=0.7, top_p=0.9))):
        steps = 3 * scale.rounds
        begin(engine, count, scale.context, steps + 8 + count * scale.context // scale.prompt * 2, sampling)
        start = time.perf_counter()
        made = sum(len(engine.turn().ids) for _ in range(steps))
        seconds = (time.perf_counter() - start) / steps
        finish()
        least = max(
            (streamed + count * scale.context * kv_a_token) / gpu.bandwidth / 1e9,
            count * streamed / gpu.teraflops / 1e12,
        )
        kind = "top-p" if sampling.temperature else "greedy"
        yield line(f"{count} stream{'s' * (count > 1)} at {scale.context} tokens, {kind}", made / steps, seconds, least)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        begin(engine, 1, scale.prompt, 1, Sampling())
        times.append(time.perf_counter() - start)
        finish()
    attention = 2 * scale.prompt * len(model.windows) * model.heads * model.head_dim
    least = scale.prompt * (streamed - 2 * model.vocab * model.embed + attention) / gpu.teraflops / 1e12
    yield line(f"a prompt of {scale.prompt}", scale.prompt, min(times), least)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--gpu", choices=gpus.GPUS, help="whose limits to use, if the table lacks this one")
    parser.add_argument("--only", choices=["kernels", "products", "engine"])
    args, began = parser.parse_args(), time.perf_counter()
    logging.basicConfig()
    scale = TOY if args.toy else FULL
    config = Config(
        device="cpu" if args.toy else "cuda",
        dtype="float32" if args.toy else "auto",
        load_format="dummy",
        max_model_len=2 * scale.prompt,
        max_num_seqs=max(*scale.streams, 8),
        max_num_batched_tokens=scale.prompt,
    )
    if args.toy:
        os.environ.update(INTERPRETER_ENVIRONMENT)
        jax.config.update("jax_platforms", "cpu")
    mesh, target, dtype = devices.open_mesh(config, "bfloat16", lambda _: None)
    kind = mesh.devices.flat[0].device_kind
    if not (gpu := gpus.GPUS.get("h100" if args.toy else args.gpu) or gpus.find(kind)):
        parser.error(f"the table has no {kind}; name the nearest with --gpu")
    print(
        f"{kind}, jax {jax.__version__}, {dtype}; limits {gpu.bandwidth} GB/s and {gpu.teraflops} TFLOP/s\n", flush=True
    )
    parts = {
        "kernels": kernels(scale, target, gpu, "float16" if args.toy else dtype, args.toy),
        "products": products(target, "float16" if args.toy else dtype, toy=args.toy),
        "engine": whole_engine(scale, config, gpu),
    }
    for line in itertools.chain(*(lines for name, lines in parts.items() if args.only in (None, name))):
        print(line, flush=True)
    print(f"\nThis took {time.perf_counter() - began:.0f} s.")


if __name__ == "__main__":
    main()
