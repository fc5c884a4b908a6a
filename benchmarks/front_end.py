"""Measures the tokens a second that the front end delivers on one core, through each door.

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

import aiohttp
import light_grpc
import stand_in
from launch import BenchmarkServer, launched, spread
from prometheus_client.parser import text_string_to_metric_families

from jaxserve.bench import load, prompts, report, senders
from jaxserve.open_files import allow_many_open_files

STREAMS, OUTPUT, QUEUE, STEP_SECONDS = 256, 1024, 10_000, 0.01
FIELDS = {"temperature": 0, "ignore_eos": True}
FLAGS = ["--device=cpu", "--load-format=dummy", f"--max-num-seqs={STREAMS}", "--max-num-batched-tokens=8192"]
FLAGS += ["--max-model-len=8192", "--max-num-queued-reqs=20000", "--disable-log-requests"]


def door(server: BenchmarkServer, name: str):
    if name == "gRPC":
        return light_grpc.connect(server.address)
    return senders.over_http(f"{server.url}/v1", FIELDS)


async def metrics(server: BenchmarkServer) -> dict[str, float]:
    async with aiohttp.request("GET", f"{server.url}/metrics") as reply:
        families = text_string_to_metric_families(await reply.text())
    return {sample.name: sample.value for family in families for sample in family.samples} | {"now": time.monotonic()}


async def until(server: BenchmarkServer, name: str, count: int) -> None:
    while (await metrics(server))[f"vllm:num_requests_{name}"] != count:
        await asyncio.sleep(0.2)


async def deliver(server: BenchmarkServer, send: load.Send, rng: random.Random) -> list[float]:
    """From the first request to the last token at the client."""
    before = await metrics(server)
    timings = await load.run(send, prompts.random_prompts(STREAMS, 16, 0, rng, text=False), OUTPUT, timeout=300)
    summary, after = report.summarise(timings, OUTPUT), await metrics(server)
    if summary["total_output_tokens"] != STREAMS * OUTPUT:
        raise SystemExit(report.table(summary))
    busy = (after["process_cpu_seconds_total"] - before["process_cpu_seconds_total"]) / summary["duration_s"]
    return [summary["output_throughput"], summary["tokens_per_chunk"], summary["itl_ms"]["p99"], 100 * busy]


async def step_times(server: BenchmarkServer, send: load.Send, rng: random.Random) -> list[float]:
    """Milliseconds from one step to the next, as the front end hears of them: with no queue, and then with one."""
    times, runs = [], []
    for name, count in (("running", STREAMS), ("waiting", QUEUE)):
        made = prompts.random_prompts(count, 16, 0, rng, text=False)
        runs.append(asyncio.create_task(load.run(send, made, 8000, timeout=300, rate=1000)))
        await asyncio.wait_for(until(server, name, count), 60)
        before = await metrics(server)
        await asyncio.sleep(10)  # Each waiting stream gets two keep-alives.
        after = await metrics(server)
        steps = after["jaxserve:engine_turns_total"] - before["jaxserve:engine_turns_total"]
        times.append(1e3 * (after["now"] - before["now"]) / steps)
    for run in reversed(runs):
        run.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await run
    return times


def pin(pid: int, core: int) -> None:
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), {core})


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args, rng = parser.parse_args(), random.Random(0)
    allow_many_open_files()
    own, other, *_ = sorted(os.sched_getaffinity(0))
    print(f"| door | tokens/s | tokens a chunk | gap at p99, ms | core busy, % | a step, ms | with {QUEUE} waiting |")
    print("| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = stand_in.write_model(Path(scratch))
        env = {"PYTHONPATH": f"{folder}:{Path(__file__).parent}", stand_in.STEP_VARIABLE: str(STEP_SECONDS)}
        async with launched([str(folder), *FLAGS], env=env) as server:
            await asyncio.sleep(5)  # The spare engine imports JAX.
            for pid, core in ((server.pid, own), (await server.engine_pid(1), other), (os.getpid(), other)):
                pin(pid, core)
            for name in ("HTTP", "gRPC"):
                async with door(server, name) as (_, send):
                    rounds = [await deliver(server, send, rng) for _ in range(args.rounds)]
                    steps = await step_times(server, send, rng)
                await until(server, "running", 0)
                cells = [
                    spread(each, digits) for each, digits in zip(zip(*rounds, strict=True), (0, 1, 0, 0), strict=True)
                ]
                print(f"| {name} | {' | '.join([*cells, *(f'{each:.1f}' for each in steps)])} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
