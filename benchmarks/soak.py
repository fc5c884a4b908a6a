"""Sends requests through both APIs while it drops connections and puts in the faults of soak_faults.py.

One round has many short requests, and a second has a few long structured replies.
Every reply is compared with what the same request got in an undisturbed run, in float32. It fails if a request is lost
or wrong, if a page stays in use, or if the front end's memory grows. Arguments that it does not know go to the server.
"""

import argparse
import asyncio
import collections
import json
import random
import re
import shutil
import statistics
import sys
import tempfile
import time
import uuid
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
from launch import BenchmarkServer, launched
from soak_faults import OPEN_FILES, Faults

from jaxserve import JaxserveError
from jaxserve.config.settings import Config
from jaxserve.frontend.inputs.served_model import ServedModel, open_model

TINY = Path(__file__).parents[1] / "tests" / "checkpoints" / "llama3-tiny"
FLAGS = ["--dtype=float32", "--max-num-seqs=8", "--max-num-batched-tokens=16", "--step-timeout=10"]
LONG_CONTEXT = 4608
LONG_CHARACTERS = 50_000
MOST_GROWTH = 1.1  # Of the front end's memory, from the second quarter of the run to the last.

Asked = dict[str, Any]
Reply = dict[int, tuple[list[int], str]]  # Each choice's tokens and text.


class Round(NamedTuple):
    name: str
    kinds: list[Asked]
    requests: int
    kills: int
    clients: int
    leaving: float  # The share of clients that may give up early.
    pages: int  # Few enough that requests are preempted.
    context: int | None = None


def make_long_requests(model: ServedModel) -> list[Asked]:
    """A bias fills a bounded JSON string with the longest plain token, so the reply ends within the context."""
    texts = {token: piece.decode(errors="replace") for token, piece in model.tokenizer.pieces.items()}
    plain = [token for token, text in texts.items() if re.fullmatch(r'[^"\\<\x00-\x1f\ufffd]+', text)]
    longest = max(plain, key=lambda token: len(texts[token]))
    most = min(LONG_CHARACTERS, len(texts[longest]) * (LONG_CONTEXT - 200))
    asked = {"guided_json": {"type": "string", "maxLength": most}, "logit_bias": {longest: 100}, "temperature": 0}
    return [asked | {"prompt": [5, 6, 7], "max_tokens": LONG_CONTEXT - 100}]


def make_requests(rng: random.Random, count: int, vocab: int) -> list[Asked]:
    prefixes = [rng.choices(range(vocab), k=length) for length in (0, 0, 20, 70)]
    extras = [
        {"temperature": 0},
        {"temperature": 1.0, "top_p": 0.9},
        {"temperature": 0.7, "top_k": 20, "n": 2},
        {"temperature": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_tokens": 4},
        {"temperature": 0, "presence_penalty": 1.0, "logprobs": 2, "prompt_logprobs": 1},
        {"temperature": 1.0, "stop": ["e ", "in"]},
        {"temperature": 1.0, "guided_json": {"type": "array", "items": {"type": "integer"}, "minItems": 30}},
    ]
    return [
        {"prompt": rng.choice(prefixes) + rng.choices(range(vocab), k=rng.randint(1, 60)), "seed": index}
        | {"max_tokens": rng.randint(4, 64), **rng.choice(extras)}
        for index in range(count)
    ]


class Doors:
    def __init__(self, server: BenchmarkServer, http: aiohttp.ClientSession) -> None:
        self.client, self._url, self._http = server.client, server.url, http

    async def metric(self, name: str) -> float:
        async with self._http.get(f"{self._url}/metrics") as response:
            return sum(map(float, re.findall(rf"^{name}\b.* (\S+)$", await response.text(), re.M)))

    async def ask(self, asked: Asked, door: str, reply: Reply) -> None:
        """Fills `reply` as it comes, so that a caller who gives up can check what it had."""

        def add(index: int, tokens: list[int], text: str) -> None:
            old_tokens, old_text = reply.get(index, ([], ""))
            reply[index] = old_tokens + tokens, old_text + text

        if schema := asked.get("guided_json"):  # A schema that is new to the server needs the grammar checker.
            asked = asked | {"guided_json": schema | {"title": uuid.uuid4().hex}}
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


def count_tokens(reply: Reply) -> int:
    return sum(len(tokens) for tokens, _ in reply.values())


async def soak(server: BenchmarkServer, doors: Doors, faults: Faults, part: Round, rng: random.Random) -> bool:
    kinds = part.kinds
    tally = collections.Counter[str]()
    references: list[Reply] = [{} for _ in kinds]
    for first in range(0, len(kinds), 50):
        batch = slice(first, first + 50)
        await asyncio.gather(*map(doors.ask, kinds[batch], ["grpc"] * 50, references[batch]))
    unsent = part.requests
    open_replies: dict[int, tuple[Reply, Reply]] = {}  # By client, each with its reference.
    memory: list[float] = []

    def progress() -> float:
        """Counts the requests that have ended, and the open ones by their share of tokens."""
        return tally.total() + sum(count_tokens(reply) / count_tokens(whole) for reply, whole in open_replies.values())

    async def outcome_of(asked: Asked, door: str, reply: Reply, reference: Reply) -> str:
        leaves = rng.random() < part.leaving
        try:
            await asyncio.wait_for(doors.ask(asked, door, reply), rng.expovariate(3) if leaves else 600)
        except TimeoutError:
            if not leaves:
                return "lost"
            begun = all(tokens == reference[index][0][: len(tokens)] for index, (tokens, _) in reply.items())
            return "left" if begun else "wrong"
        except (JaxserveError, aiohttp.ClientError) as error:
            print(f"lost: {error}", file=sys.stderr)
            return "lost"
        return "right" if reply == reference else "wrong"

    async def client(number: int) -> None:
        nonlocal unsent
        while unsent:
            unsent -= 1
            door = ("whole", "grpc", "events")[unsent % 3]
            kind = rng.randrange(len(kinds))
            await faults.port_is_free.wait()
            open_replies[number] = Reply(), references[kind]
            outcome = await outcome_of(kinds[kind], door, *open_replies[number])
            del open_replies[number]
            tally[outcome] += 1
            if tally.total() % 10 == 0 and faults.port_is_free.is_set():
                memory.append(await doors.metric("process_resident_memory_bytes"))

    async def killer() -> None:
        for number in range(part.kills):
            mark = 0.9 * part.requests * (number + rng.random()) / part.kills
            await asyncio.sleep(rng.uniform(0, 0.2))
            while progress() < mark:
                await asyncio.sleep(0.01)
            await faults.inject()

    start = time.perf_counter()
    await asyncio.gather(killer(), *map(client, range(part.clients)))
    seconds = time.perf_counter() - start
    # A new engine has no pages to leak, so the last one gets its share of clients that leave.
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*(doors.ask(kind, "events", {}) for kind in kinds[: part.clients])), 0.2)
    await asyncio.sleep(2)
    held = [await doors.metric(f"vllm:{name}") for name in ("kv_cache_usage_perc", "num_requests_running")]
    deaths = await doors.metric("jaxserve:engine_deaths_total")
    print(f"{part.requests} {part.name} requests in {seconds:.0f} s, with {deaths:.0f} engines killed")
    print(
        f"right {tally['right']}, left by their clients {tally['left']}, lost {tally['lost']}, wrong {tally['wrong']}"
    )
    print(f"preempted {await doors.metric('vllm:num_preemptions_total'):.0f}, KV in use at the end {held[0]:.0%}")
    if deaths != part.kills:
        print(server.log[-20_000:], file=sys.stderr)
    return memory_is_steady(memory) and not (tally["lost"] or tally["wrong"] or any(held)) and deaths == part.kills


def memory_is_steady(memory: list[float]) -> bool:
    quarter = len(memory) // 4
    if not quarter:  # The round had too few requests to tell.
        return True
    early = statistics.median(memory[quarter : 2 * quarter])
    late = statistics.median(memory[-quarter:])
    print(f"the front end's memory: {early / 2**20:.1f} MiB in the second quarter, {late / 2**20:.1f} in the last")
    return late < MOST_GROWTH * early


async def run_round(part: Round, model: Path, flags: list[str], rng: random.Random) -> bool:
    """The server gets a copy of the checkpoint, which the faults replace and remove."""
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = shutil.copytree(model, Path(scratch, "model"))
        if part.context:
            config = json.loads((checkpoint / "config.json").read_text())
            (checkpoint / "config.json").write_text(json.dumps(config | {"max_position_embeddings": part.context}))
        arguments = [str(checkpoint), *FLAGS, f"--num-gpu-blocks-override={part.pages}", *flags]
        async with (
            launched(arguments, open_files=OPEN_FILES) as server,
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as http,
        ):
            return await soak(server, Doors(server, http), Faults(server, checkpoint), part, rng)


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=str(TINY))
    defaults = {"requests": 2000, "kills": 20, "clients": 16, "long-requests": 8, "long-kills": 7, "seed": 0}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args, flags = parser.parse_known_args()
    rng = random.Random(args.seed)
    model = open_model(Config(model=args.model))
    short = make_requests(rng, min(args.requests // 4, 300), model.model_config.vocab)
    long = make_long_requests(model)
    rounds = [
        Round("short", short, args.requests, args.kills, args.clients, leaving=0.1, pages=40),
        Round("long", long, args.long_requests, args.long_kills, 2, leaving=0, pages=480, context=LONG_CONTEXT),
    ]
    passed = [await run_round(part, model.folder, flags, rng) for part in rounds if part.requests]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
