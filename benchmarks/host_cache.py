"""Measures what the host cache gains on conversations, what it costs where nothing is reused, and replicas' hit rates.

Arguments that this script does not know go to every server.
"""

import argparse
import asyncio
import random
import statistics
import time
from typing import NamedTuple

from launch import MODEL, BenchmarkServer, alternating, launched, print_header, print_row, ratios, spread

CONVERSATIONS = 16
FIRST_TOKENS = 1024
TURN_TOKENS = 32  # In each message, and in each reply.
TURNS = 4
CLIENTS = 2
PAGE_TOKENS = 16
WORKING_SET_PAGES = CONVERSATIONS * (FIRST_TOKENS + 2 * TURN_TOKENS * TURNS) // PAGE_TOKENS
HOST_CACHE = "--kv-offloading-size=1"
OPTIONS = {"temperature": 0, "ignore_eos": True}
SETTLE_SECONDS = 5  # The standby engines import JAX.


class Setup(NamedTuple):
    pool_share: float  # Of the working set, in the pools of all replicas together.
    has_host_cache: bool
    replicas: int

    def flags(self) -> list[str]:
        num_pages = int(WORKING_SET_PAGES * self.pool_share) // self.replicas
        flags = [f"--num-gpu-blocks-override={num_pages}", "--max-model-len=2048", f"-dp={self.replicas}"]
        return [*flags, HOST_CACHE] if self.has_host_cache else flags


SETUPS = [
    Setup(pool_share, has_host_cache, replicas)
    for pool_share, has_host_cache in ((0.25, False), (0.25, True), (1.25, False))
    for replicas in (1, 2)
]


class Workload(NamedTuple):
    streams: int
    prompt: int
    reply: int


WITHOUT_REUSE = [Workload(16, 128, 128), Workload(4, 1024, 16)]


def random_tokens(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(1000, 30_000), k=count)


async def converse(server: BenchmarkServer) -> tuple[list[float], float]:
    """Returns each turn's time to its first token, and the share of all prompt tokens that were cached."""
    rng = random.Random(0)
    histories = [random_tokens(rng, FIRST_TOKENS) for _ in range(CONVERSATIONS)]
    locks = [asyncio.Lock() for _ in histories]
    order = list(range(CONVERSATIONS)) * TURNS
    rng.shuffle(order)
    turns = iter([(index, random_tokens(rng, TURN_TOKENS)) for index in order])
    first_token_seconds = []
    usages = []

    async def take_turn(history: list[int]) -> None:
        began = time.perf_counter()
        reply: list[int] = []
        async for chunk in server.client.stream(history, max_tokens=TURN_TOKENS, **OPTIONS):
            if chunk.token_ids and not reply:
                first_token_seconds.append(time.perf_counter() - began)
            reply += chunk.token_ids
        usages.append(chunk.usage)
        history += reply

    async def run_client() -> None:
        for index, message in turns:
            async with locks[index]:
                histories[index] += message
                await take_turn(histories[index])

    await asyncio.gather(*(run_client() for _ in range(CLIENTS)))
    hit_rate = sum(usage.cached_tokens for usage in usages) / sum(usage.prompt_tokens for usage in usages)
    return first_token_seconds, hit_rate


async def measure_conversations(flags: list[str]) -> None:
    print_header("pool over working set", "host cache", "replicas", "median first token, ms", "hit rate")
    for setup in SETUPS:
        async with launched([MODEL, *setup.flags(), *flags]) as server:
            await server.wait_for_host_cache()
            await asyncio.sleep(SETTLE_SECONDS)
            seconds, hit_rate = await converse(server)
        median_ms = f"{1e3 * statistics.median(seconds):.0f}"
        host_cache = "yes" if setup.has_host_cache else "no"
        print_row(setup.pool_share, host_cache, setup.replicas, median_ms, f"{hit_rate:.1%}")


async def tokens_per_second(server: BenchmarkServer, workload: Workload, rng: random.Random) -> float:
    prompts = [random_tokens(rng, workload.prompt) for _ in range(workload.streams)]
    began = time.perf_counter()
    await asyncio.gather(*(server.client.generate(each, max_tokens=workload.reply, **OPTIONS) for each in prompts))
    return workload.streams * workload.reply / (time.perf_counter() - began)


async def measure_cost(flags: list[str], rounds: int) -> None:
    rng = random.Random(0)
    arguments = [MODEL, f"--num-gpu-blocks-override={WORKING_SET_PAGES // 4}", "--max-model-len=2048", *flags]
    async with launched(arguments) as plain, launched([*arguments, HOST_CACHE]) as cached:
        await cached.wait_for_host_cache()
        await asyncio.sleep(SETTLE_SECONDS)
        print_header("streams and tokens", "without, tokens/s", "with the host cache", "ratio")
        for workload in WITHOUT_REUSE:
            rates: dict[BenchmarkServer, list[float]] = {plain: [], cached: []}
            for round_index in range(rounds):
                for server in alternating(rates, round_index):
                    rates[server].append(await tokens_per_second(server, workload, rng))
            name = f"{workload.streams} x ({workload.prompt} in, {workload.reply} out)"
            ratio = spread(ratios(rates[cached], rates[plain]), 3)
            print_row(name, spread(rates[plain], 1), spread(rates[cached], 1), ratio)
        dropped = await cached.total("jaxserve:host_cache_dropped_total")
        stored = await cached.total("vllm:kv_offload_store_bytes_total")
        print(f"\n{stored / 2**30:.1f} GiB were stored, and {dropped:.0f} pages dropped.")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", choices=["conversations", "cost"])
    parser.add_argument("--rounds", type=int, default=15, help="of the cost")
    args, flags = parser.parse_known_args()
    if args.only != "cost":
        await measure_conversations(flags)
        print()
    if args.only != "conversations":
        await measure_cost(flags, args.rounds)


if __name__ == "__main__":
    asyncio.run(main())
