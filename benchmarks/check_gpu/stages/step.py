"""Times the engine's step on Llama-3.1-8B with made-up weights, and then profiles it."""

import collections
import itertools
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

from check_gpu.check import Check
from check_gpu.device import always_drafting, open_engine
from check_gpu.llama import head_folder, least_seconds, model_folder
from check_gpu.report import Figure
from jaxserve.checkpoint.configs import read_model_config
from jaxserve.config.settings import Config
from jaxserve.ipc.messages import NOT_A_NUMBER, Abort, EngineRequest, SamplingOptions
from jaxserve.planning.limits import Limits
from jaxserve_sharding import gpus

_SAMPLINGS = {
    "greedy": SamplingOptions(),
    "top-p": SamplingOptions(temperature=0.6, top_p=0.9),  # Llama 3.1's own defaults.
}
_NUM_DRAFTS = 3
_KERNELS_SHOWN = 10
_KERNELS_LOGGED = 300
_SPARE_TOKENS = 192  # For each stream: more than it makes while the others' prompts run and the steps are timed.


class _Sizes(NamedTuple):
    streams: tuple[int, ...]
    context: int
    prompt: int
    steps: int


_FULL = _Sizes(streams=(1, 32, 256), context=1024, prompt=8192, steps=50)
_TOY = _Sizes(streams=(1, 2), context=8, prompt=128, steps=4)


def measure(check: Check, num_drafts: int = 0) -> None:
    """Times decode steps and a long prompt, and then profiles them.

    The profiles come last, because a profiler is likelier to fail, and XLA uses no CUDA graph under one.
    """
    sizes = _TOY if check.toy else _FULL
    bench = _Bench(check, sizes, num_drafts)
    fitting = [count for count in sizes.streams if count * (sizes.context + _SPARE_TOKENS) <= bench.ready.kv_tokens]
    for count in sizes.streams:
        if count not in fitting:
            check.record(_name(count, sizes), Figure("not run: the KV pool is too small"))
    for count, kind in itertools.product(fitting, _SAMPLINGS):
        bench.time_decode(count, kind)
    bench.time_prompt()

    for count in fitting:
        bench.start_streams(count, _SAMPLINGS["top-p"])
        _profile(check, f"{_name(count, sizes)}, top-p", bench.step, repeats=min(sizes.steps, 10))
        bench.end_streams()
    _profile(check, f"a prompt of {sizes.prompt:,}", bench.run_prompt, repeats=1)


def measure_with_drafts(check: Check) -> None:
    """Does the same with an EAGLE-3 head. A step takes as long whether or not its drafts are accepted.

    The largest batch has no room for drafts, and shows what the head costs when it only keeps up.
    """
    measure(check, _NUM_DRAFTS)


def measure_other_matmuls(check: Check) -> None:
    """Does the same with Triton's matmuls where the GPU table says cuBLASLt's, and the other way round."""
    usual_tuning = gpus.tuning_for

    def other_tuning(kind: str, major: int) -> gpus.GpuTuning:
        tuning = usual_tuning(kind, major)
        return tuning._replace(triton_matmuls=not tuning.triton_matmuls)

    with mock.patch.object(gpus, "tuning_for", other_tuning):
        measure(check)


def _name(count: int, sizes: _Sizes) -> str:
    return f"{count} stream{'s' * (count > 1)} at {sizes.context:,} tokens"


class _Bench:
    def __init__(self, check: Check, sizes: _Sizes, num_drafts: int) -> None:
        self._check = check
        self._num_drafts = num_drafts
        self._sizes = sizes
        folder = model_folder(check)
        config = Config(
            device=check.device,
            load_format="dummy",
            max_model_len=2 * sizes.prompt,
            max_num_seqs=max(*sizes.streams, 8),
            max_num_batched_tokens=sizes.prompt,
            speculative_config=always_drafting(head_folder(check), num_drafts) if num_drafts else None,
        )
        # Only the buckets that will be timed are compiled.
        buckets = sorted({max(min(count * (1 + num_drafts), max(sizes.streams)), 8) for count in sizes.streams})
        began = time.perf_counter()
        with mock.patch.object(Limits, "_buckets", lambda _, most: [*(size for size in buckets if size < most), most]):
            self._engine, self.ready = open_engine(folder, config)
        about = f"the engine's start, with {self.ready.attention_backend} attention in {self.ready.dtype}"
        check.record(about, Figure(time.perf_counter() - began, "s"))
        self._model = read_model_config(folder)
        self._gpu = check.limits_of(self.ready.device)
        self._request_ids = itertools.count()
        self._lengths: dict[int, int] = {}  # Of the open requests.

    def time_decode(self, count: int, kind: str) -> None:
        self.start_streams(count, _SAMPLINGS[kind])
        context = np.mean(list(self._lengths.values())) + self._sizes.steps / 2
        began = time.perf_counter()
        made = sum(self.step() for _ in range(self._sizes.steps))
        seconds = (time.perf_counter() - began) / self._sizes.steps
        self.end_streams()
        if made < count * self._sizes.steps:
            raise RuntimeError(f"{count} streams made {made} tokens in {self._sizes.steps} steps")
        self._record(f"{_name(count, self._sizes)}, {kind}", seconds, count, float(context), 1)

    def time_prompt(self) -> None:
        times = []
        for _ in range(3):
            began = time.perf_counter()
            self.run_prompt()
            times.append(time.perf_counter() - began)
        length = self._sizes.prompt
        self._record(f"a prompt of {length:,}", float(np.median(times)), 1, length, length)

    def start_streams(self, count: int, sampling: SamplingOptions) -> None:
        """Returns once all of them decode. Each stream's prompt is the same every time, so it is soon cached."""
        for stream in range(count):
            self._add(stream, self._sizes.context, _SPARE_TOKENS, sampling)
        while min(self._lengths.values()) < self._sizes.context + 3:
            self.step()

    def end_streams(self) -> None:
        for request_id in self._lengths:
            self._engine.handle(Abort(request_id))
        while not self._engine.idle:
            self.step()
        self._lengths.clear()

    def run_prompt(self) -> None:
        self._add(2**20 + next(self._request_ids), self._sizes.prompt, 1, SamplingOptions())
        while not self._engine.idle:
            self.step()
        self._lengths.clear()

    def step(self) -> int:
        """Returns the number of tokens made."""
        output = self._engine.step()
        if NOT_A_NUMBER in output.tokens:
            raise RuntimeError("the logits were not finite")
        for request_id in output.ids:
            self._lengths[request_id] += 1
        return len(output.ids)

    def _add(self, seed: int, length: int, max_tokens: int, sampling: SamplingOptions) -> None:
        request_id = next(self._request_ids)
        prompt = np.random.default_rng(seed).integers(self._model.spec.vocab_size, size=length).tolist()
        self._engine.handle(EngineRequest(request_id, prompt, [], max_tokens, frozenset(), sampling))
        self._lengths[request_id] = length

    def _record(self, name: str, seconds: float, streams: int, context: float, new_tokens: int) -> None:
        step = Figure(seconds * 1e3, "ms")
        rate = Figure(streams * new_tokens / seconds, "tokens/s")
        if self._gpu:
            least = least_seconds(self._model, self._gpu, streams=streams, context=context, new_tokens=new_tokens)
            step.limit = least * 1e3
            rate.limit = streams * new_tokens / least
        self._check.record(f"{name}: a step", step)
        if not self._num_drafts:  # With drafts, the rate depends on how many a trained head gets accepted.
            self._check.record(f"{name}: rate", rate)


def _profile(check: Check, name: str, run_step: Callable[[], object], *, repeats: int) -> None:
    """Records the kernels that take the most time in a step. Names that differ only by a number count as one."""
    with check.attempt(f"{name}: profile"), tempfile.TemporaryDirectory() as folder:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(repeats):
                run_step()
        micros: dict[str, float] = collections.defaultdict(float)
        launches: collections.Counter[str] = collections.Counter()
        events = list(_kernel_events(Path(folder)))
        _log_last_kernels(name, events)
        for kernel, nanoseconds in events:
            kernel = re.sub(r"([._]\d+)+$", "", kernel)[:60]
            micros[kernel] += nanoseconds / 1e3 / repeats
            launches[kernel] += 1
        if not micros:
            raise RuntimeError("the profiler saw no kernel")
        check.record(f"{name}: all {launches.total() / repeats:.0f} kernels", Figure(sum(micros.values()), "us"))
        for kernel in sorted(micros, key=micros.__getitem__, reverse=True)[:_KERNELS_SHOWN]:
            check.record(f"{name}: {launches[kernel] / repeats:.0f} x {kernel}", Figure(micros[kernel], "us"))


def _log_last_kernels(name: str, events: list[tuple[str, float]]) -> None:
    """Writes the end of the last step to the log, in order: the last layers, the head and the sampler."""
    print(f"The last kernels of {name}, in microseconds:")
    for kernel, nanoseconds in events[-_KERNELS_LOGGED:]:
        print(f"{nanoseconds / 1e3:10.1f}  {kernel[:100]}")


def _kernel_events(folder: Path) -> Iterator[tuple[str, float]]:
    """A GPU's kernels are the events of its streams. A CPU's are those that name an HLO operation."""
    [path] = folder.rglob("*.xplane.pb")
    for plane in jax.profiler.ProfileData.from_file(str(path)).planes:
        for line in plane.lines:
            on_gpu = plane.name.startswith("/device:GPU") and line.name.startswith("Stream")
            for event in line.events:
                if on_gpu or (jax.default_backend() == "cpu" and "hlo_op" in dict(event.stats)):
                    yield event.name, event.duration_ns
