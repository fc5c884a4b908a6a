"""Times several versions of one small program."""

import os
import statistics
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from check_gpu.check import describe

_SAMPLES = 5


class Program(NamedTuple):
    function: Callable[[Any], Any]
    inputs: Any


def time_programs(programs: Mapping[str, Program], calls: int) -> dict[str, float | str]:
    """Gives each one's median seconds for a call, or why it failed. They compile together, and run one at a time."""

    def compile_program(program: Program) -> Callable[[Any], Any]:
        return jax.jit(program.function).lower(program.inputs).compile()

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
        compiling = {name: threads.submit(compile_program, program) for name, program in programs.items()}
    results: dict[str, float | str] = {}
    for name, job in compiling.items():
        try:
            results[name] = _median_seconds(job.result(), programs[name].inputs, calls)
        except Exception as error:  # Such as a tile that overflows shared memory. The others are still of use.
            traceback.print_exc()
            results[name] = f"failed ({describe(error)[:100]})"
    return results


def _median_seconds(compiled: Callable[[Any], Any], inputs: Any, calls: int) -> float:
    for _ in range(2):  # The second call captures the CUDA graph.
        jax.block_until_ready(compiled(inputs))
    samples = []
    for _ in range(min(_SAMPLES, calls)):
        began = time.perf_counter()
        for _ in range(calls):
            result = compiled(inputs)
        jax.block_until_ready(result)
        samples.append((time.perf_counter() - began) / calls)
    return statistics.median(samples)
