"""Starts `jaxserve serve` and measures it over gRPC: start-up time, output tokens a second, and time to first token.

Arguments that this script does not know go to the server.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from typing import NamedTuple

from launch import MODEL, launched, spread

from jaxserve import AsyncClient


class Workload(NamedTuple):
    streams: int
    prompt: int
    output: int
    prefix: int = 0  # Tokens before the prompt that all streams share, and that the server has seen.

    def __str__(self) -> str:
        shared = f"a cached prefix of {self.prefix} + " if self.prefix else ""
        return f"{self.streams} x ({shared}{self.prompt} in, {self.output} out)"


WORKLOADS = [Workload(1, 64, 128), Workload(16, 128, 128), Workload(4, 1024, 16), Workload(16, 16, 32, prefix=1024)]


async def start_seconds(arguments: list[str], cache: str) -> float:
    """From a server's launch to its first token."""
    start = time.perf_counter()
    async with launched(arguments, cache) as server:
        await server.client.generate([1], max_tokens=1)
        return time.perf_counter() - start


async def measure(client: AsyncClient, workload: Workload, vocab: int, rng: random.Random) -> tuple[float, float]:
    """Output tokens a second, from the first request to the last token, and the median seconds to a first token."""

    async def stream(prompt: list[int], count: int) -> float:
        sent = time.perf_counter()
        chunks = client.stream(prompt, max_tokens=count, temperature=0, ignore_eos=True)
        arrivals = [time.perf_counter() async for chunk in chunks for _ in chunk.token_ids]
        if len(arrivals) != count:
            raise SystemExit(f"asked for {count} tokens and got {len(arrivals)}")
        return arrivals[0] - sent

    prefix = rng.choices(range(vocab), k=workload.prefix)
    if prefix:
        await stream(prefix, 1)
    prompts = [prefix + rng.choices(range(vocab), k=workload.prompt) for _ in range(workload.streams)]
    start = time.perf_counter()
    waits = await asyncio.gather(*(stream(prompt, workload.output) for prompt in prompts))
    return workload.streams * workload.output / (time.perf_counter() - start), statistics.median(waits)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    args, flags = parser.parse_known_args()
    rng = random.Random(0)
    results: dict[Workload, list[tuple[float, float]]] = {workload: [] for workload in WORKLOADS}
    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = [await start_seconds([args.model, *flags], cache) for _ in range(args.rounds + 1)]
        async with launched([args.model, *flags], cache) as server:
            client, info = server.client, await server.client.model_info()
            for _ in range(args.rounds + 1):
                for workload in WORKLOADS:
                    results[workload].append(await measure(client, workload, info.vocab_size, rng))

    print(
        f"{args.model}, {info.dtype}, {info.tensor_parallel_size} x {info.device}, {info.attention_backend} attention"
    )
    print(f"Medians of {args.rounds} rounds, with their range.\n")
    print("| streams and tokens | output tokens/s | first token, ms |\n| --- | --- | --- |")
    for workload, (_, *rounds) in results.items():  # The first round runs each program for the first time.
        print(f"| {workload} | {spread([rate for rate, _ in rounds])} | {spread([1e3 * wait for _, wait in rounds])} |")
    print(f"\nSeconds from launch to first token: {cold:.1f} with no compile cache, {spread(warm, 1)} with it.")


if __name__ == "__main__":
    asyncio.run(main())
