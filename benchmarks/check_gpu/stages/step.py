"""Times the engine's step on Llama-3.1-8B with made-up weights, and then profiles it."""

import collections
import itertools
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import jax

from check_gpu.bench import FULL, SAMPLINGS, SPARE_TOKENS, TOY, Bench, decode_name
from check_gpu.check import Check
from check_gpu.report import Figure
from jaxserve_sharding import gpus

_NUM_DRAFTS = 3
_KERNELS_SHOWN = 10
_KERNELS_LOGGED = 300


def measure(check: Check, num_drafts: int = 0) -> None:
    """Times decode steps and a long prompt, and then profiles them.

    The profiles come last, because a profiler is likelier to fail, and XLA uses no CUDA graph under one.
    """
    sizes = TOY if check.toy else FULL
    bench = Bench(check, sizes, num_drafts)
    fitting = [count for count in sizes.streams if count * (sizes.context + SPARE_TOKENS) <= bench.ready.kv_tokens]
    for count in sizes.streams:
        if count not in fitting:
            check.record(decode_name(count, sizes), Figure("not run: the KV pool is too small"))
    for count, kind in itertools.product(fitting, SAMPLINGS):
        bench.time_decode(count, kind)
    bench.time_prompt()

    for count in fitting:
        bench.start_streams(count, SAMPLINGS["top-p"])
        _profile(check, f"{decode_name(count, sizes)}, top-p", bench.step, repeats=min(sizes.steps, 10))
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
