"""Measures the tokens a second that the front end delivers on one core, through each API.

The engine is the real one on a stand-in device, which takes 10 ms a step. It shares another core with the client.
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

import aiohttp
import light_grpc
import stand_in
from launch import BenchmarkServer, launched, print_header, print_row, spread
from prometheus_client.parser import text_string_to_metric_families

from jaxserve.bench import load, prompts, report, senders
from jaxserve.open_files import allow_many_open_files

STREAMS = 256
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
    tokens_per_chunk: float
    p99_gap_ms: float
    cpu_percent: float


def connect(server: BenchmarkServer, api: str) -> contextlib.AbstractAsyncContextManager[tuple[object, load.Send]]:
    if api == "gRPC":
        return light_grpc.connect(server.address)
    return senders.over_http(f"{server.url}/v1", {"temperature": 0, "ignore_eos": True})


async def read_metrics(server: BenchmarkServer) -> dict[str, float]:
    """Returns each metric by its name, and the time of reading as `now`."""
    async with aiohttp.request("GET", f"{server.url}/metrics") as reply:
        families = text_string_to_metric_families(await reply.text())
    metrics = {sample.name: sample.value for family in families for sample in family.samples}
    metrics["now"] = time.monotonic()
    return metrics


async def wait_for_requests(server: BenchmarkServer, state: str, count: int) -> None:
    """Waits until `count` requests are in `state`, which is "running" or "waiting"."""
    while (await read_metrics(server))[f"vllm:num_requests_{state}"] != count:
        await asyncio.sleep(0.2)


async def measure_delivery(server: BenchmarkServer, send: load.Send, rng: random.Random) -> Delivery:
    """Measures one round, from the first request to the last token at the client."""
    before = await read_metrics(server)
    batch = prompts.random_prompts(STREAMS, 16, 0, rng, text=False)
    timings = await load.run(send, batch, OUTPUT_TOKENS, timeout=300)
    summary = report.summarise(timings, OUTPUT_TOKENS)
    after = await read_metrics(server)
    if summary["total_output_tokens"] != STREAMS * OUTPUT_TOKENS:
        raise SystemExit(report.table(summary))
    cpu_seconds = after["process_cpu_seconds_total"] - before["process_cpu_seconds_total"]
    return Delivery(
        tokens_per_second=summary["output_throughput"],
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
        before = await read_metrics(server)
        await asyncio.sleep(10)  # Each waiting stream gets two keep-alives.
        after = await read_metrics(server)
        steps = after["jaxserve:engine_turns_total"] - before["jaxserve:engine_turns_total"]
        seconds = after["now"] - before["now"]
        step_ms.append(1e3 * seconds / steps)
    for task in reversed(tasks):
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
    return step_ms


def pin(pid: int, core: int) -> None:
    """Restricts every thread of a process to one core."""
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), {core})


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rng = random.Random(0)
    allow_many_open_files()
    front_end_core, shared_core, *_ = sorted(os.sched_getaffinity(0))
    step_columns = ["a step, ms", f"with {QUEUED_REQUESTS} waiting"]
    print_header("API", "tokens/s", "tokens a chunk", "gap at p99, ms", "core busy, %", *step_columns)
    with tempfile.TemporaryDirectory() as scratch:
        folder = stand_in.write_model(Path(scratch))
        env = {"PYTHONPATH": f"{folder}:{Path(__file__).parent}", stand_in.STEP_VARIABLE: str(STEP_SECONDS)}
        async with launched([str(folder), *FLAGS], env=env) as server:
            await asyncio.sleep(5)  # The standby engine imports JAX.
            pin(server.pid, front_end_core)
            pin(await server.engine_pid(1), shared_core)
            pin(os.getpid(), shared_core)
            for api in ("HTTP", "gRPC"):
                async with connect(server, api) as (_, send):
                    rounds = [await measure_delivery(server, send, rng) for _ in range(args.rounds)]
                    no_queue_ms, long_queue_ms = await measure_steps(server, send, rng)
                await wait_for_requests(server, "running", 0)
                print_row(
                    api,
                    spread([delivery.tokens_per_second for delivery in rounds]),
                    spread([delivery.tokens_per_chunk for delivery in rounds], 1),
                    spread([delivery.p99_gap_ms for delivery in rounds]),
                    spread([delivery.cpu_percent for delivery in rounds]),
                    f"{no_queue_ms:.1f}",
                    f"{long_queue_ms:.1f}",
                )


if __name__ == "__main__":
    asyncio.run(main())
