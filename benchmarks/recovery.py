"""Kills an engine under open streams, and times the longest pause between two tokens of any of them.

Arguments that this script does not know go to the server, such as --kv-offloading-size and -dp. With replicas, the one
that runs the most streams is killed.
"""

import argparse
import asyncio
import itertools
import os
import random
import signal
import time

from launch import MODEL, BenchmarkServer, launched, print_header, print_row, spread

TOKENS_BEFORE = 16  # The engine is killed once every stream has this many.
TOKENS_AFTER = 32  # Far more than can have been on their way then.
SETTLE_SECONDS = 8  # For the standby engine to start.


async def longest_pause(server: BenchmarkServer, num_streams: int, prompt_tokens: int, rng: random.Random) -> float:
    arrivals: list[list[float]] = [[] for _ in range(num_streams)]  # Of each token of each stream.

    async def stream(times: list[float]) -> None:
        prompt = rng.choices(range(1000), k=prompt_tokens)
        async for chunk in server.client.stream(prompt, max_tokens=2000, temperature=0, ignore_eos=True):
            times += [time.perf_counter()] * len(chunk.token_ids)

    streams = [asyncio.create_task(stream(times)) for times in arrivals]
    await server.wait_until(lambda: min(map(len, arrivals)) >= TOKENS_BEFORE)
    engine_pid = await server.busiest_engine_pid()
    num_before = [len(times) for times in arrivals]
    os.kill(engine_pid, signal.SIGKILL)
    await server.wait_until(
        lambda: all(len(times) >= count + TOKENS_AFTER for times, count in zip(arrivals, num_before, strict=True))
    )
    for task in streams:
        task.cancel()
    await asyncio.wait(streams)

    pauses = []
    for times, count in zip(arrivals, num_before, strict=True):
        pauses += [later - earlier for earlier, later in itertools.pairwise(times[count - 1 :])]
    return max(pauses)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--prompt-tokens", type=int, nargs="+", default=[600, 6000])
    args, flags = parser.parse_known_args()
    rng = random.Random(0)
    print_header("tokens in each prompt", "longest pause, s")
    async with launched([args.model, *flags]) as server:
        await server.wait_for_host_cache()
        num_engines = len(server.engine_pids())
        for prompt_tokens in args.prompt_tokens:
            pauses = []
            for _ in range(args.rounds):
                await asyncio.sleep(SETTLE_SECONDS)
                pauses.append(await longest_pause(server, args.streams, prompt_tokens, rng))
                num_engines += 1
                await server.engine_pid(num_engines)
            print_row(prompt_tokens, spread(pauses, 2))
        print("\nThe last engine took", await server.wait_for_log(r"took (.*)", num_engines))


if __name__ == "__main__":
    asyncio.run(main())
