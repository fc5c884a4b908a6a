"""Kills the engine under open streams, and times the pause until each has its next token.

Arguments that this script does not know go to the server.
"""

import argparse
import asyncio
import os
import random
import signal
import time

from launch import MODEL, launched, spread

from jaxserve import AsyncClient


async def pauses(client: AsyncClient, pid: int, streams: int, rng: random.Random) -> list[float]:
    """Each stream has 128 tokens of prompt, which the next engine must compute again."""
    begun, killed = asyncio.Barrier(streams), []

    async def stream() -> float:
        chunks = client.stream(rng.choices(range(1000), k=128), max_tokens=1000, temperature=0, ignore_eos=True)
        await anext(chunks)
        if await begun.wait() == 0:
            os.kill(pid, signal.SIGKILL)
            killed.append(time.perf_counter())
        async for _ in chunks:
            if killed and time.perf_counter() - killed[0] > 0.3:  # Earlier ones were on their way already.
                break
        pause = time.perf_counter() - killed[0]
        await chunks.aclose()
        return pause

    return await asyncio.gather(*(stream() for _ in range(streams)))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    args, flags = parser.parse_known_args()
    rng, engines = random.Random(0), 0
    print("| open streams | the first goes on, s | the last goes on, s |\n| --- | --- | --- |")
    async with launched([args.model, *flags]) as server:
        for streams in (1, 8):
            rounds = []
            for _ in range(args.rounds):
                await asyncio.sleep(12)  # For the spare to start, and the engine to load all its programs.
                engines += 1
                rounds.append(await pauses(server.client, await server.engine_pid(engines), streams, rng))
            print(f"| {streams} | {spread([*map(min, rounds)], 1)} | {spread([*map(max, rounds)], 1)} |")
        print("\nThe last engine took", (await server.wait_for_log(r"took (.*)", engines + 1)))


if __name__ == "__main__":
    asyncio.run(main())
