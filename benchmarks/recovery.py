"""Kills the engine under open streams, and times the pause until each has its next token.

Arguments that this script does not know go to the server.
"""

import argparse
import asyncio
import os
import random
import signal
import time

from launch import MODEL, launched, print_header, print_row, spread

from jaxserve import AsyncClient

PROMPT_TOKENS = 128  # The next engine must compute these again for each stream.
IN_FLIGHT_SECONDS = 0.3  # A chunk that arrives this soon after the kill came from the old engine.


async def measure_pauses(client: AsyncClient, engine_pid: int, streams: int, rng: random.Random) -> list[float]:
    """Kills the engine once every stream has a token. Returns the seconds until each has one from the next engine."""
    all_started = asyncio.Barrier(streams)
    killed_at: float | None = None

    async def stream() -> float:
        nonlocal killed_at
        prompt = rng.choices(range(1000), k=PROMPT_TOKENS)
        chunks = client.stream(prompt, max_tokens=1000, temperature=0, ignore_eos=True)
        await anext(chunks)
        if await all_started.wait() == 0:  # Exactly one of the streams gets 0.
            os.kill(engine_pid, signal.SIGKILL)
            killed_at = time.perf_counter()
        async for _ in chunks:
            if killed_at is not None and time.perf_counter() - killed_at > IN_FLIGHT_SECONDS:
                break
        pause = time.perf_counter() - killed_at
        await chunks.aclose()
        return pause

    return await asyncio.gather(*(stream() for _ in range(streams)))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    args, flags = parser.parse_known_args()
    rng = random.Random(0)
    num_killed = 0
    print_header("open streams", "the first goes on, s", "the last goes on, s")
    async with launched([args.model, *flags]) as server:
        for streams in (1, 8):
            shortest = []
            longest = []
            for _ in range(args.rounds):
                await asyncio.sleep(12)  # The standby engine starts, and the engine loads all its programs.
                engine_pid = await server.engine_pid(num_killed + 1)
                pauses = await measure_pauses(server.client, engine_pid, streams, rng)
                num_killed += 1
                shortest.append(min(pauses))
                longest.append(max(pauses))
            print_row(streams, spread(shortest, 1), spread(longest, 1))
        phases = await server.wait_for_log(r"took (.*)", num_killed + 1)
        print("\nThe last engine took", phases)


if __name__ == "__main__":
    asyncio.run(main())
