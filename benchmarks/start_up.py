"""Times `jaxserve serve` from its launch to a first token. Other arguments go to the server."""

import argparse
import asyncio
import tempfile
import time
from typing import NamedTuple

from launch import MODEL, launched, spread


class StartUp(NamedTuple):
    seconds: float
    phases: str  # The engine's own timings, from the log.


async def time_start_up(arguments: list[str], compile_cache: str) -> StartUp:
    began = time.perf_counter()
    async with launched(arguments, compile_cache) as server:
        await server.client.generate([1], max_tokens=1)
        seconds = time.perf_counter() - began
        return StartUp(seconds, await server.wait_for_log(r"took (.*)"))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()
    arguments = [args.model, *flags]
    cold = []
    warm = []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as compile_cache:
            cold.append(await time_start_up(arguments, compile_cache))
            for _ in range(2):
                warm.append(await time_start_up(arguments, compile_cache))
    print("| compile cache | launch to first token, s | the engine's part of the last run |\n| --- | --- | --- |")
    for name, runs in (("none", cold), ("warm", warm)):
        print(f"| {name} | {spread([run.seconds for run in runs], 1)} | {runs[-1].phases} |")


if __name__ == "__main__":
    asyncio.run(main())
