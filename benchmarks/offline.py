"""Compares a list of prompts through `LLM.generate`, `Client.generate` and `run-batch` with a server's best throughput.

The server's figure is that of `jaxserve bench`'s load generator, on the same prompts, at its best concurrency.
No figure includes start-up, and the prefix cache is off, so that every round computes the same.
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from launch import MODEL, BenchmarkServer, alternating, launched, print_header, print_row, ratios, spread

from jaxserve import LLM, AsyncClient, Client
from jaxserve.bench import load, senders

SAMPLING: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
WORDS = ["river", "stone", "light", "house", "winter", "bread", "road", "music", "garden", "paper", "window", "horse"]


def make_prompts(count: int, length: int) -> list[str]:
    """Each word is one token."""
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS, k=length)) for _ in range(count)]


async def time_bench(server: BenchmarkServer, prompts: Sequence[str], output_len: int, concurrency: int) -> float:
    async with senders.over_grpc(AsyncClient(server.address), SAMPLING) as (_, send):
        began = time.perf_counter()
        timings = await load.run(send, prompts, output_len, timeout=3600, concurrency=concurrency)
        seconds = time.perf_counter() - began
    assert all(timing.output_tokens == output_len for timing in timings)
    return seconds


def time_list(model: LLM | Client, prompts: Sequence[str], output_len: int) -> float:
    began = time.perf_counter()
    replies = model.generate(prompts, max_tokens=output_len, use_tqdm=False, **SAMPLING)
    seconds = time.perf_counter() - began
    assert all(len(reply.token_ids) == output_len for reply in replies)
    return seconds


def time_run_batch(flags: list[str], prompts: Sequence[str], output_len: int) -> float:
    """Returns the seconds from the log's line that the engine is ready to the last write of the output."""
    with tempfile.TemporaryDirectory() as folder:
        input_path = Path(folder, "in.jsonl")
        output_path = Path(folder, "out.jsonl")
        with input_path.open("w") as file:
            for index, prompt in enumerate(prompts):
                body = {"prompt": prompt, "max_tokens": output_len, **SAMPLING}
                print(json.dumps({"custom_id": str(index), "url": "/v1/completions", "body": body}), file=file)
        command = [sys.executable, "-m", "jaxserve", "run-batch", *flags, f"-i={input_path}", f"-o={output_path}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
            assert process.stdout
            log = [(time.time(), line) for line in process.stdout]
        if process.returncode:
            raise SystemExit("".join(line for _, line in log[-20:]))
        began = next(when for when, line in log if "engine ready" in line)
        results = [json.loads(line) for line in output_path.read_text().splitlines()]
        assert all(result["response"]["body"]["usage"]["completion_tokens"] == output_len for result in results)
        return output_path.stat().st_mtime - began


async def compare(args: argparse.Namespace) -> None:
    prompts = make_prompts(args.prompts, args.input_len)
    settings = {
        "max_num_seqs": args.max_num_seqs,
        "max_model_len": 256,
        "no_enable_prefix_caching": True,
        "disable_log_requests": True,
    }
    flags = [args.model, *(f"--{name}" if value is True else f"--{name}={value}" for name, value in settings.items())]
    async with launched(flags) as server:
        with LLM(args.model, **settings) as llm, Client(server.address) as client:
            for model in (llm, client):
                time_list(model, prompts[: args.max_num_seqs], args.output_len)
            bench = partial(time_bench, server, prompts, args.output_len)
            concurrencies = [args.max_num_seqs * factor for factor in (1, 2, 8)]
            trials = {concurrency: await bench(concurrency) for concurrency in concurrencies}
            best = min(trials, key=lambda concurrency: trials[concurrency])
            print(", ".join(f"{seconds:.1f} s at concurrency {each}" for each, seconds in trials.items()), end="\n\n")

            baseline = f"the server at concurrency {best}"
            ways: dict[str, Any] = {
                baseline: partial(bench, best),
                "`LLM.generate`": partial(asyncio.to_thread, time_list, llm, prompts, args.output_len),
                "`Client.generate`": partial(asyncio.to_thread, time_list, client, prompts, args.output_len),
                "`run-batch`": partial(asyncio.to_thread, time_run_batch, flags, prompts, args.output_len),
            }
            rates: dict[str, list[float]] = {name: [] for name in ways}
            for round_index in range(args.rounds):
                for name in alternating(ways, round_index):
                    rates[name].append(args.prompts * args.output_len / await ways[name]())

    print_header("through", "output tokens/s", "share of the server's", "within 10%")
    for name, rate in rates.items():
        shares = ratios(rate, rates[baseline])
        print_row(name, spread(rate), spread(shares, 2), "yes" if statistics.median(shares) >= 0.9 else "no")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompts", type=int, default=2000)
    parser.add_argument("--input-len", type=int, default=4)
    parser.add_argument("--output-len", type=int, default=4)
    parser.add_argument("--max-num-seqs", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    asyncio.run(compare(parser.parse_args()))


if __name__ == "__main__":
    main()
