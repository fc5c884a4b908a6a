"""Sends mixed requests through both doors while it kills engines and drops connections at random.

Every reply is compared with what the same request got in an undisturbed run, in float32. It fails if a request is lost
or wrong, if a page stays in use, or if the front end's memory grows. Arguments that it does not know go to the server.
"""

import argparse
import asyncio
import collections
import json
import os
import random
import re
import signal
import statistics
import sys
import time
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

import aiohttp
from launch import Server, launched

from jaxserve import JaxserveError

TINY = Path(__file__).parents[1] / "tests" / "checkpoints" / "llama3-tiny"
# The pool is small, so that requests are pre-empted too.
FLAGS = ["--dtype=float32", "--max-num-seqs=8", "--max-num-batched-tokens=16", "--num-gpu-blocks-override=40"]
MOST_GROWTH = 1.1  # Of the front end's memory, from the second quarter of the run to the last.

Asked = dict[str, Any]
Reply = dict[int, tuple[list[int], str]]  # Each choice's tokens and text.


def make_requests(rng: random.Random, count: int, vocab: int) -> list[Asked]:
    prefixes = [rng.choices(range(vocab), k=length) for length in (0, 0, 20, 70)]
    extras = [
        {"temperature": 0},
        {"temperature": 1.0, "top_p": 0.9},
        {"temperature": 0.7, "top_k": 20, "n": 2},
        {"temperature": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_tokens": 4},
        {"temperature": 0, "presence_penalty": 1.0, "logprobs": 2, "prompt_logprobs": 1},
        {"temperature": 1.0, "stop": ["e ", "in"]},
    ]
    return [
        {"prompt": rng.choice(prefixes) + rng.choices(range(vocab), k=rng.randint(1, 60)), "seed": index}
        | {"max_tokens": rng.randint(4, 64), **rng.choice(extras)}
        for index in range(count)
    ]


class Doors:
    def __init__(self, server: Server, http: aiohttp.ClientSession) -> None:
        self.client, self._url, self._http = server.client, server.url, http

    async def metric(self, name: str) -> float:
        async with self._http.get(f"{self._url}/metrics") as response:
            return sum(map(float, re.findall(rf"^{name}\b.* (\S+)$", await response.text(), re.M)))

    async def ask(self, asked: Asked, door: str, reply: Reply) -> None:
        """Fills `reply` as it comes, so that a caller who gives up can check what it had."""

        def add(index: int, tokens: list[int], text: str) -> None:
            old_tokens, old_text = reply.get(index, ([], ""))
            reply[index] = old_tokens + tokens, old_text + text

        if door == "grpc":
            async with aclosing(self.client.stream(**asked)) as chunks:
                async for chunk in chunks:
                    add(chunk.index, chunk.token_ids, chunk.text)
            return
        body = asked | {"stream": door == "events", "return_token_ids": True}
        async with self._http.post(f"{self._url}/v1/completions", json=body, read_bufsize=2**20) as response:
            async for line in response.content:
                if (data := line.removeprefix(b"data: ")).startswith(b"{"):
                    if "error" in (event := json.loads(data)):
                        raise JaxserveError(event["error"]["message"])
                    for choice in event["choices"]:
                        add(choice["index"], choice["token_ids"], choice["text"])


async def soak(server: Server, doors: Doors, args: argparse.Namespace) -> bool:
    rng, tally = random.Random(args.seed), collections.Counter[str]()
    kinds = make_requests(rng, min(args.requests // 4, 300), (await server.client.model_info()).vocab_size)
    references: list[Reply] = [{} for _ in kinds]
    await asyncio.gather(*map(doors.ask, kinds, ["grpc"] * len(kinds), references))
    plans = [
        (rng.randrange(len(kinds)), rng.choice(["grpc", "events", "whole"]), rng.random() < 0.1, rng.expovariate(3))
        for _ in range(args.requests)
    ]
    memory: list[float] = []

    async def client() -> None:
        while plans:
            (kind, door, leaves, patience), reply = plans.pop(), Reply()
            try:
                await asyncio.wait_for(doors.ask(kinds[kind], door, reply), patience if leaves else 300)
                tally["right" if reply == references[kind] else "wrong"] += 1
            except TimeoutError:
                begun = all(tokens == references[kind][index][0][: len(tokens)] for index, (tokens, _) in reply.items())
                tally["lost" if not leaves else "left" if begun else "wrong"] += 1
            except (JaxserveError, aiohttp.ClientError) as error:
                print(f"lost: {error}", file=sys.stderr)
                tally["lost"] += 1
            if tally.total() % 10 == 0:
                memory.append(await doors.metric("process_resident_memory_bytes"))

    async def killer() -> None:
        marks = sorted(rng.sample(range(args.requests - args.clients), args.kills))
        for count, mark in enumerate(marks, 1):
            pid = await server.engine_pid(count)
            await asyncio.sleep(rng.uniform(0, 0.2))
            while tally.total() < mark:
                await asyncio.sleep(0.01)
            os.kill(pid, rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSEGV]))
        await server.engine_pid(args.kills + 1)

    start = time.perf_counter()
    await asyncio.gather(killer(), *(client() for _ in range(args.clients)))
    seconds = time.perf_counter() - start
    # A new engine has no pages to leak, so the last one gets its share of clients that leave.
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*(doors.ask(kind, "events", {}) for kind in kinds[: args.clients])), 0.2)
    await asyncio.sleep(2)
    held = [await doors.metric(f"vllm:{name}") for name in ("kv_cache_usage_perc", "num_requests_running")]
    deaths, quarter = await doors.metric("jaxserve:engine_deaths_total"), len(memory) // 4
    early, late = statistics.median(memory[quarter : 2 * quarter]), statistics.median(memory[-quarter:])
    print(f"{args.requests} requests in {seconds:.0f} s, with {deaths:.0f} engines killed")
    print(
        f"right {tally['right']}, left by their clients {tally['left']}, lost {tally['lost']}, wrong {tally['wrong']}"
    )
    print(f"pre-empted {await doors.metric('vllm:num_preemptions_total'):.0f}, KV in use at the end {held[0]:.0%}")
    print(f"the front end's memory: {early / 2**20:.1f} MiB in the second quarter, {late / 2**20:.1f} in the last")
    if deaths != args.kills:
        print(server.log, file=sys.stderr)
    return not (tally["lost"] or tally["wrong"] or any(held)) and deaths == args.kills and late < MOST_GROWTH * early


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=str(TINY))
    for name, default in (("requests", 2000), ("kills", 20), ("clients", 16), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args, flags = parser.parse_known_args()
    async with launched([args.model, *FLAGS, *flags]) as server, aiohttp.ClientSession() as http:
        return 0 if await soak(server, Doors(server, http), args) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
