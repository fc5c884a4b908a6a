"""Measures what a draft model gains on ordinary chat and code prompts, beside llama.cpp with the same pair.

It needs `scripts/setup peers`, CMake and a C++ compiler, and a machine that is doing nothing else. Arguments that this
script does not know go to jaxserve.
"""

import argparse
import asyncio
import contextlib
import json
import time
from pathlib import Path
from typing import NamedTuple

import aiohttp
import llama_cpp_peer
from launch import MODEL, alternating, launched, print_header, print_row, ratios, spread

from jaxserve.cache_home import user_cache

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MAX_DRAFTS = 7
CHAT = [
    "Explain why the sky is blue.",
    "Write a short email to my landlord, asking to have the heating fixed.",
    "What should I see on a weekend in Lisbon?",
    "How does a vaccine work?",
]
CODE = [
    "Write a Python function that merges two sorted lists.",
    "Write a JavaScript function that debounces another function.",
    "Write an SQL query that finds the three best-paid employees in each department, and explain it.",
    "Write a C function that reverses a linked list.",
]


class Task(NamedTuple):
    name: str
    prompts: list[str]
    temperature: float = 0
    streams: int = 1
    tokens: int = 96


TASKS = [
    Task("chat, greedy", CHAT),
    Task("code, greedy", CODE),
    Task("chat at 0.7", CHAT, 0.7),
    Task("code at 0.7", CODE, 0.7),
    Task("16 streams of both, greedy", CHAT + CODE, streams=16, tokens=64),
    Task("32 streams, a full batch", CHAT + CODE, streams=32, tokens=48),
]


async def complete(url: str, task: Task, index: int) -> int:
    """Returns the number of tokens made. Its system prompt begins differently each time, so no prefix is cached."""
    system = f"Session {index}. You are a helpful assistant."
    message = task.prompts[index % len(task.prompts)]
    prompt = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n"
    body = {"prompt": prompt, "max_tokens": task.tokens, "temperature": task.temperature, "seed": index}
    body |= {"top_p": 1, "top_k": 0, "min_p": 0}  # llama.cpp has other defaults.
    async with aiohttp.request("POST", f"{url}/v1/completions", json=body, raise_for_status=True) as reply:
        return (await reply.json())["usage"]["completion_tokens"]


async def measure_throughput(url: str, task: Task, round_index: int) -> float:
    """Returns output tokens a second, from the first request to the last token."""
    first = 1000 * TASKS.index(task) + round_index * task.streams
    began = time.perf_counter()
    counts = await asyncio.gather(*(complete(url, task, first + stream) for stream in range(task.streams)))
    return sum(counts) / (time.perf_counter() - began)


async def compare(task: Task, urls: list[str], rounds: int) -> None:
    """`urls` are pairs of a server without drafts and one with. With one stream, each round takes the next prompt."""
    if task.streams > llama_cpp_peer.SLOTS:
        urls = urls[:2]
    rates: dict[str, list[float]] = {url: [] for url in urls}
    for round_index in range(rounds):
        for url in alternating(urls, round_index):
            rates[url].append(await measure_throughput(url, task, round_index))
    cells = []
    for plain, drafting in zip(urls[::2], urls[1::2], strict=True):
        cells += spread(rates[plain], 1), spread(rates[drafting], 1), spread(ratios(rates[drafting], rates[plain]), 2)
    print_row(task.name, *cells)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--tasks", type=int, nargs="+", default=range(len(TASKS)), help="their numbers, from 0")
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--peer-drafts", default=llama_cpp_peer.DRAFT_SETTINGS, help="llama.cpp's flags for drafting")
    default_folder = (user_cache() or Path()) / "jaxserve" / "peer"
    parser.add_argument("--folder", type=Path, default=default_folder, help="where llama.cpp is kept")
    args, flags = parser.parse_known_args()
    speculation = ["--speculative-config", json.dumps({"model": MODEL, "num_speculative_tokens": MAX_DRAFTS})]

    async with contextlib.AsyncExitStack() as stack:
        urls = []
        for own_flags in ([], speculation):
            urls.append((await stack.enter_async_context(launched([TARGET, *own_flags, *flags]))).url)
        if not args.no_peer:
            for model in (TARGET, MODEL):
                llama_cpp_peer.install(args.folder, model)
            plain = "--flash-attn on --ctx-size 4096"
            drafting = f"{plain} --model-draft {llama_cpp_peer.gguf_path(args.folder, MODEL)} {args.peer_drafts}"
            for settings in (plain, drafting):
                urls.append(await stack.enter_async_context(llama_cpp_peer.started(args.folder, TARGET, settings)))
        for url in urls:
            await complete(url, Task("warm-up", CHAT, tokens=16), index=99_999)

        names = ["jaxserve", "llama.cpp"][: len(urls) // 2]
        print_header("task", *(column for name in names for column in (f"{name}, tokens/s", "with drafts", "ratio")))
        for number in args.tasks:
            await compare(TASKS[number], urls, args.rounds)


if __name__ == "__main__":
    asyncio.run(main())
