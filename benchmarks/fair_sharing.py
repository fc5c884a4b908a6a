"""Measures how long a short request waits beside a heavy one, and what sharing the engine costs in throughput.

With --baseline, a second server runs an earlier commit. The two alternate, and each ratio is taken within a round.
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
from typing import Any

import aiohttp
from launch import BenchmarkServer, alternating, launched, print_header, print_row, ratios, spread

ROOT = Path(__file__).parents[1]
FLAGS = ["--device=cpu", "--dtype=float32", "--disable-log-requests"]
CONTEXT = 20_480
HEAD_START = 10  # A load runs for this many steps before the short request is sent.
CHECKOUT = "this checkout"  # The name of the server that is not the baseline.


@dataclass(frozen=True)
class Load:
    name: str
    prompt_tokens: tuple[int, int]  # The least and the most.
    output_tokens: int
    prompts: int = 1  # In each request.
    n: int = 1
    requests: int = 1

    @property
    def fills_slots(self) -> bool:
        return self.prompts * self.n > 1

    def bodies(self, rng: random.Random) -> list[dict[str, Any]]:
        """Returns the body of each request to /v1/completions."""
        fields = {"max_tokens": self.output_tokens, "n": self.n, "ignore_eos": True, "temperature": 0, "stream": True}
        bodies = []
        for _ in range(self.requests):
            prompts = [self._random_prompt(rng) for _ in range(self.prompts)]
            bodies.append({"prompt": prompts, **fields})
        return bodies

    def _random_prompt(self, rng: random.Random) -> list[int]:
        length = rng.randint(*self.prompt_tokens)
        return rng.choices(range(600), k=length)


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
    first_token: float  # The seconds from sending the short request to its token.
    next_slot: float  # The seconds from sending it until one of the load's choices ends, or 0 if slots are free.


Runs = dict[tuple[str, Load], list[Run]]  # By the server's name and the load, with one run for each round.


async def complete(session: aiohttp.ClientSession, body: dict[str, Any]) -> list[float]:
    """Sends a request, and returns the time at which each choice ended."""
    ends = []
    async with session.post("/v1/completions", json=body, raise_for_status=True) as reply:
        async for line in reply.content:
            if re.search(rb'"finish_reason": ?"length"', line):
                ends.append(time.perf_counter())
    if len(ends) != len(body["prompt"]) * body["n"]:
        raise SystemExit("a reply was cut short")
    return ends


async def count_steps(server: BenchmarkServer) -> int:
    [count] = await server.metric("jaxserve:engine_turns_total")
    return int(count)


async def time_short_request(session: aiohttp.ClientSession, rng: random.Random) -> float:
    began = time.perf_counter()
    [body] = SHORT.bodies(rng)
    [end] = await complete(session, body)
    return end - began


async def run_load(server: BenchmarkServer, session: aiohttp.ClientSession, load: Load, seed: int) -> Run:
    rng = random.Random(f"{load.name} {seed}")
    bodies = load.bodies(rng)
    steps_before = await count_steps(server)
    began = time.perf_counter()
    replies = asyncio.gather(*(complete(session, body) for body in bodies))
    while not replies.done() and await count_steps(server) < steps_before + HEAD_START:
        await asyncio.sleep(0.02)
    sent = time.perf_counter()
    first_token = await time_short_request(session, rng)
    ends = [end for reply in await replies for end in reply]
    seconds = time.perf_counter() - began
    next_slot = 0.0
    if load.fills_slots:
        next_slot = min((end - sent for end in ends if end > sent), default=0)
    steps = await count_steps(server) - steps_before
    return Run(seconds, steps, first_token, next_slot)


def write_model(folder: Path) -> Path:
    """Copies the tests' tiny Llama, with a context that holds the long prompt."""
    shutil.copytree(ROOT / "tests" / "checkpoints" / "llama3-tiny", folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    return folder


def export_commit(commit: str, folder: Path) -> dict[str, str]:
    """Extracts a commit into `folder`, and returns the environment in which a server runs its code."""
    packages = ["client", "kernels", "sharding"]
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "jaxserve", *packages], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return {"PYTHONPATH": os.pathsep.join(str(folder / name) for name in ["", *packages])}


def milliseconds(seconds: list[float]) -> str:
    return spread([1e3 * each for each in seconds])


def print_waits(alone: dict[str, list[float]], runs: Runs, baselines: list[str]) -> None:
    """Prints how long the short request waited, alone and beside each heavy load."""
    baseline_columns = [f"its first token at {name}, ms" for name in baselines]
    print_header("a short request", "its first token, ms", "the next free slot, ms", "a step, ms", *baseline_columns)
    baseline_cells = [milliseconds(alone[name]) for name in baselines]
    print_row("alone", milliseconds(alone[CHECKOUT]), "", "", *baseline_cells)
    for load in HEAVY:
        our_runs = runs[CHECKOUT, load]
        first_token = milliseconds([run.first_token for run in our_runs])
        next_slot = milliseconds([run.next_slot for run in our_runs])
        step = milliseconds([run.seconds / run.steps for run in our_runs])
        baseline_cells = [milliseconds([run.first_token for run in runs[name, load]]) for name in baselines]
        print_row(f"beside {load.name}", first_token, next_slot, step, *baseline_cells)
    print()


def print_throughput(runs: Runs, baselines: list[str]) -> None:
    """Prints the seconds and the steps that each load took."""
    columns = ["load", "seconds", "steps"]
    for name in baselines:
        columns += [f"seconds at {name}", f"steps at {name}", f"throughput over that at {name}"]
    print_header(*columns)
    for load in (ORDINARY, *HEAVY):
        cells = [load.name]
        seconds = {}
        for name in (CHECKOUT, *baselines):
            seconds[name] = [run.seconds for run in runs[name, load]]
            cells.append(spread(seconds[name], 1))
            cells.append(spread([run.steps for run in runs[name, load]]))
        for name in baselines:
            cells.append(spread(ratios(seconds[name], seconds[CHECKOUT]), 2))
        print_row(*cells)
    print()


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--baseline", metavar="COMMIT", help="also run the loads on this commit of the checkout")
    args, flags = parser.parse_known_args()
    servers: dict[str, BenchmarkServer] = {}
    sessions: dict[str, aiohttp.ClientSession] = {}
    alone: dict[str, list[float]] = {}  # The short request's seconds on each idle server.
    runs: Runs = defaultdict(list)
    async with contextlib.AsyncExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = write_model(scratch / "model")
        environments: dict[str, dict[str, str]] = {CHECKOUT: {}}
        if args.baseline:
            environments[args.baseline] = export_commit(args.baseline, scratch / "baseline")
        for name, environment in environments.items():
            server = await stack.enter_async_context(launched([str(model), *FLAGS, *flags], env=environment))
            servers[name] = server
            sessions[name] = await stack.enter_async_context(aiohttp.ClientSession(server.url))
        await asyncio.sleep(5)  # The standby engines import JAX.
        for name, session in sessions.items():
            await run_load(servers[name], session, ORDINARY, -1)  # A program's first call is slower.
            rng = random.Random(0)
            alone[name] = [await time_short_request(session, rng) for _ in range(9)]
        for round_index in range(args.rounds):
            for load in (ORDINARY, *HEAVY):
                for name in alternating(sessions, round_index):
                    runs[name, load].append(await run_load(servers[name], sessions[name], load, round_index))
    baselines = [name for name in sessions if name != CHECKOUT]
    print_waits(alone, runs, baselines)
    print_throughput(runs, baselines)


if __name__ == "__main__":
    asyncio.run(main())
