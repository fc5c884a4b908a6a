"""Measures the tokens a second that the front end delivers on one core, through each API.

The engines are the real ones on a stand-in device, and each replica has 256 streams. They share the other cores with
the client. A front end that is short of CPU sends several tokens in a chunk, so its core is busy at any high rate.
With fewer cores than processes, the engines may be what limits the rate, and the client reads late, which adds to gaps.
"""

import argparse
import asyncio
import contextlib
import os
import random
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import light_grpc
import stand_in
from launch import BenchmarkServer, launched, print_header, print_row, spread

from jaxserve.bench import load, prompts, report, senders
from jaxserve.open_files import allow_many_open_files

STREAMS = 256  # On each replica.
OUTPUT_TOKENS = 1024
QUEUED_REQUESTS = 10_000
STEP_SECONDS = 0.01
FLAGS = [
    "--device=cpu",
    "--load-format=dummy",
    f"--max-num-seqs={STREAMS}",
    "--max-num-batched-tokens=8192",
    "--max-model-len=8192",
    "--max-num-queued-reqs=20000",
    "--disable-log-requests",
]


class Delivery(NamedTuple):
    tokens_per_second: float
    tokens_per_cpu_second: float  # Of the front end's process alone.
    tokens_per_chunk: float
    p99_gap_ms: float
    cpu_percent: float


def connect(server: BenchmarkServer, api: str) -> contextlib.AbstractAsyncContextManager[tuple[object, load.Send]]:
    if api == "gRPC":
        return light_grpc.connect(server.address)
    return senders.over_http(f"{server.url}/v1", {"temperature": 0, "ignore_eos": True})


async def wait_for_requests(server: BenchmarkServer, state: str, count: int) -> None:
    """Waits until `count` requests are in `state`, which is "running" or "waiting"."""
    while await server.total(f"vllm:num_requests_{state}") != count:
        await asyncio.sleep(0.2)


async def measure_delivery(server: BenchmarkServer, send: load.Send, rng: random.Random, replicas: int) -> Delivery:
    """Measures one round, from the first request to the last token at the client."""
    cpu_before = await server.total("process_cpu_seconds_total")
    batch = prompts.random_prompts(replicas * STREAMS, 16, 0, rng, text=False)
    timings = await load.run(send, batch, OUTPUT_TOKENS, timeout=300)
    summary = report.summarise(timings, OUTPUT_TOKENS)
    cpu_seconds = await server.total("process_cpu_seconds_total") - cpu_before
    if summary["total_output_tokens"] != len(batch) * OUTPUT_TOKENS:
        raise SystemExit(report.table(summary))
    return Delivery(
        tokens_per_second=summary["output_throughput"],
        tokens_per_cpu_second=summary["total_output_tokens"] / cpu_seconds,
        tokens_per_chunk=summary["tokens_per_chunk"],
        p99_gap_ms=summary["itl_ms"]["p99"],
        cpu_percent=100 * cpu_seconds / summary["duration_s"],
    )


async def measure_steps(server: BenchmarkServer, send: load.Send, rng: random.Random) -> list[float]:
    """Returns the milliseconds between steps, as the front end sees them: with no queue, and then with one."""
    step_ms = []
    tasks = []
    for state, count in (("running", STREAMS), ("waiting", QUEUED_REQUESTS)):
        batch = prompts.random_prompts(count, 16, 0, rng, text=False)
        tasks.append(asyncio.create_task(load.run(send, batch, 8000, timeout=300, rate=1000)))
        await asyncio.wait_for(wait_for_requests(server, state, count), 60)
        steps_before = await server.total("jaxserve:engine_turns_total")
        start_time = time.monotonic()
        await asyncio.sleep(10)  # Each waiting stream gets two keep-alives.
        steps = await server.total("jaxserve:engine_turns_total") - steps_before
        seconds = time.monotonic() - start_time
        step_ms.append(1e3 * seconds / steps)
    for task in reversed(tasks):
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
    return step_ms


def pin(pid: int, *cores: int) -> None:
    """Restricts every thread of a process to these cores."""
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data-parallel-size", "-dp", type=int, default=1, dest="replicas")
    parser.add_argument("--step-ms", type=float, default=1e3 * STEP_SECONDS, help="the stand-in device's time a step")
    args = parser.parse_args()
    rng = random.Random(0)
    allow_many_open_files()
    front_end_core, *shared_cores = sorted(os.sched_getaffinity(0))
    # Several engines may have to take turns on a core, and their steps would then say nothing of the front end.
    step_columns = ["a step, ms", f"with {QUEUED_REQUESTS} waiting"] if args.replicas == 1 else []
    rate_columns = ["tokens/s", "tokens a CPU second"]
    print_header("API", *rate_columns, "tokens a chunk", "gap at p99, ms", "core busy, %", *step_columns)
    with tempfile.TemporaryDirectory() as scratch:
        folder = stand_in.write_model(Path(scratch))
        env = {"PYTHONPATH": f"{folder}:{Path(__file__).parent}", stand_in.STEP_VARIABLE: str(args.step_ms / 1e3)}
        async with launched([str(folder), *FLAGS, f"--data-parallel-size={args.replicas}"], env=env) as server:
            await asyncio.sleep(4 + args.replicas)  # The standby engines import JAX.
            pin(server.pid, front_end_core)
            for pid in (*server.engine_pids(), os.getpid()):
                pin(pid, *shared_cores)
            for api in ("HTTP", "gRPC"):
                async with connect(server, api) as (_, send):
                    rounds = [await measure_delivery(server, send, rng, args.replicas) for _ in range(args.rounds)]
                    step_ms = await measure_steps(server, send, rng) if step_columns else []
                await wait_for_requests(server, "running", 0)
                print_row(
                    api,
                    spread([delivery.tokens_per_second for delivery in rounds]),
                    spread([delivery.tokens_per_cpu_second for delivery in rounds]),
                    spread([delivery.tokens_per_chunk for delivery in rounds], 1),
                    spread([delivery.p99_gap_ms for delivery in rounds]),
                    spread([delivery.cpu_percent for delivery in rounds]),
                    *(f"{milliseconds:.1f}" for milliseconds in step_ms),
                )


if __name__ == "__main__":
    asyncio.run(main())
