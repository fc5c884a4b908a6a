"""Measures how long a short request waits beside a heavy one, and what sharing the engine costs in throughput.

With --baseline, a second server runs an earlier commit. The two take turns, and each ratio is taken within a round.
Arguments that this script does not know go to both.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from launch import launched, spread

ROOT = Path(__file__).parents[1]
FLAGS = ["--device=cpu", "--dtype=float32", "--disable-log-requests"]
CONTEXT = 20_480
HEAD_START = 10  # Steps that a load has before the short request is sent.


@dataclass(frozen=True)
class Load:
    name: str
    prompt: tuple[int, int]  # The least and the most tokens.
    output: int
    prompts: int = 1
    n: int = 1
    requests: int = 1

    @property
    def fills_slots(self) -> bool:
        return self.prompts * self.n > 1

    def bodies(self, rng: random.Random) -> list[dict]:
        def prompt() -> list[int]:
            return rng.choices(range(600), k=rng.randint(*self.prompt))

        shared = {"max_tokens": self.output, "n": self.n, "ignore_eos": True, "temperature": 0, "stream": True}
        return [{"prompt": [prompt() for _ in range(self.prompts)], **shared} for _ in range(self.requests)]


SHORT = Load("a short request", (5, 5), 1)
ORDINARY = Load("96 requests of 16 to 512 tokens in, 64 out", (16, 512), 64, requests=96)
HEAVY = [
    Load("a prompt of 20,000 tokens", (20_000, 20_000), 1),
    Load("`n: 64`, 256 tokens each", (100, 100), 256, n=64),
    Load("a list of 2,000 prompts, 8 tokens each", (8, 32), 8, prompts=2000),
]


@dataclass
class Run:
    seconds: float
    steps: int
    first_token: float  # Of the short request, in seconds, as is the next.
    next_slot: float


async def complete(session: aiohttp.ClientSession, body: dict) -> list[float]:
    """Returns when each choice ended."""
    ends = []
    async with session.post("/v1/completions", json=body, raise_for_status=True) as reply:
        async for line in reply.content:
            if re.search(rb'"finish_reason": ?"length"', line):
                ends.append(time.perf_counter())
    if len(ends) != len(body["prompt"]) * body["n"]:
        raise SystemExit("a reply was cut short")
    return ends


async def count_steps(session: aiohttp.ClientSession) -> int:
    async with session.get("/metrics") as reply:
        [count] = re.findall(r"^jaxserve:engine_turns_total\S* (\S+)", await reply.text(), re.MULTILINE)
    return int(float(count))


async def time_short_request(session: aiohttp.ClientSession, rng: random.Random) -> float:
    began = time.perf_counter()
    [end] = await complete(session, *SHORT.bodies(rng))
    return end - began


async def run(session: aiohttp.ClientSession, load: Load, seed: int) -> Run:
    rng = random.Random(f"{load.name} {seed}")
    bodies = load.bodies(rng)
    steps_before = await count_steps(session)
    began = time.perf_counter()
    replies = asyncio.gather(*(complete(session, body) for body in bodies))
    while not replies.done() and await count_steps(session) < steps_before + HEAD_START:
        await asyncio.sleep(0.02)
    sent = time.perf_counter()
    first_token = await time_short_request(session, rng)
    ends = [end for reply in await replies for end in reply]
    seconds = time.perf_counter() - began
    next_slot = min((end - sent for end in ends if end > sent), default=0) if load.fills_slots else 0
    return Run(seconds, await count_steps(session) - steps_before, first_token, next_slot)


def write_model(folder: Path) -> Path:
    """The tests' tiny Llama, with a context that holds the long prompt."""
    shutil.copytree(ROOT / "tests" / "checkpoints" / "llama3-tiny", folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    return folder


def export(commit: str, folder: Path) -> dict[str, str]:
    """Returns the environment in which a server runs the code of that commit."""
    packages = ["client", "kernels", "sharding"]
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "jaxserve", *packages], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return {"PYTHONPATH": os.pathsep.join(str(folder / name) for name in ["", *packages])}


def milliseconds(seconds: list[float]) -> str:
    return spread([1e3 * each for each in seconds])


def show(alone: dict[str, list[float]], runs: dict[tuple[str, Load], list[Run]]) -> None:
    ours, *others = alone
    columns = ["a short request", "its first token, ms", "the next free slot, ms", "a step, ms"]
    rows = [[*columns, *(f"its first token at {name}, ms" for name in others)]]
    rows.append(["alone", milliseconds(alone[ours]), "", "", *(milliseconds(alone[name]) for name in others)])
    for load in HEAVY:
        first_tokens = [milliseconds([each.first_token for each in runs[name, load]]) for name in alone]
        next_slot = milliseconds([each.next_slot for each in runs[ours, load]])
        step = milliseconds([each.seconds / each.steps for each in runs[ours, load]])
        rows.append([f"beside {load.name}", first_tokens[0], next_slot, step, *first_tokens[1:]])
    print_table(rows)

    rows = [["load", "seconds", "steps"]]
    for name in others:
        rows[0] += [f"seconds at {name}", f"steps at {name}", f"throughput over that at {name}"]
    for load in (ORDINARY, *HEAVY):
        row = [load.name]
        for name in alone:
            row.append(spread([each.seconds for each in runs[name, load]], 1))
            row.append(spread([each.steps for each in runs[name, load]]))
        for name in others:
            pairs = zip(runs[ours, load], runs[name, load], strict=True)
            row.append(spread([theirs.seconds / own.seconds for own, theirs in pairs], 2))
        rows.append(row)
    print_table(rows)


def print_table(rows: list[list[str]]) -> None:
    head, *body = rows
    for row in (head, ["---"] * len(head), *body):
        print(f"| {' | '.join(row)} |")
    print()


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--baseline", metavar="COMMIT", help="also run the loads on this commit of the checkout")
    args, flags = parser.parse_known_args()
    alone, runs, sessions = defaultdict(list), defaultdict(list), {}
    async with contextlib.AsyncExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = write_model(scratch / "model")
        environments: dict[str, dict[str, str]] = {"this checkout": {}}
        if args.baseline:
            environments[args.baseline] = export(args.baseline, scratch / "baseline")
        for name, environment in environments.items():
            server = await stack.enter_async_context(launched([str(model), *FLAGS, *flags], env=environment))
            sessions[name] = await stack.enter_async_context(aiohttp.ClientSession(server.url))
        await asyncio.sleep(5)  # The spare engines import JAX.
        for name, session in sessions.items():
            await run(session, ORDINARY, -1)  # A program's first call is slower.
            rng = random.Random(0)
            alone[name] = [await time_short_request(session, rng) for _ in range(9)]
        for index in range(args.rounds):
            for load in (ORDINARY, *HEAVY):
                for name in list(sessions)[:: 1 if index % 2 else -1]:
                    runs[name, load].append(await run(sessions[name], load, index))
    show(alone, runs)


if __name__ == "__main__":
    asyncio.run(main())
