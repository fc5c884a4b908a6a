"""Times `jaxserve serve` from its launch to a first token. Other arguments go to the server."""

import argparse
import asyncio
import tempfile
import time

from launch import MODEL, launched, spread


async def start(arguments: list[str], cache: str) -> tuple[float, str]:
    began = time.perf_counter()
    async with launched(arguments, cache) as server:
        await server.client.generate([1], max_tokens=1)
        return time.perf_counter() - began, await server.wait_for_log(r"took (.*)")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()
    cold, warm = [], []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(await start([args.model, *flags], cache))
            warm += [await start([args.model, *flags], cache) for _ in range(2)]
    print("| compile cache | launch to first token, s | the engine's part of the last run |\n| --- | --- | --- |")
    for name, runs in (("none", cold), ("warm", warm)):
        print(f"| {name} | {spread([seconds for seconds, _ in runs], 1)} | {runs[-1][1]} |")


if __name__ == "__main__":
    asyncio.run(main())
