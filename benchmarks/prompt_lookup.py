"""Measures what --speculative-config gains where a reply copies its prompt, and what it costs where drafts miss.

Two servers take turns, and each ratio is taken within a round. Arguments that this script does not know go to both.
"""

import argparse
import asyncio
import json
import re
import textwrap
import time
from typing import NamedTuple

import aiohttp
from launch import MODEL, BenchmarkServer, launched, spread

CONFIG = {"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_max": 4, "prompt_lookup_min": 2}
PASSAGE = (
    "The harbour opens at six, when the first boats come in from the outer banks. Buyers wait on the quay with crates "
    "of ice, and by eight the best of the catch has left for the city. The afternoon belongs to the yard, where hulls "
    "are scraped and painted and nets are mended by hand. In winter the wind keeps the fleet at home for weeks, and "
    "the town lives on what it salted in the autumn."
)
CODE = textwrap.dedent("""\
    def summarise(orders):
        total = 0
        largest = None
        for order in orders:
            if order.cancelled:
                continue
            total += order.price * order.quantity
            if largest is None or order.price > largest.price:
                largest = order
        return {"total": total, "largest": largest, "count": len(orders)}
    """)
STORY = "Write a long story about a lighthouse keeper."


class Task(NamedTuple):
    name: str
    asked: str
    begun: str = ""  # The reply's start, without which so small a model may do something else.
    tokens: int = 80
    temperature: float = 0
    streams: int = 1


TASKS = [
    Task("quote a passage", f"Repeat this text word for word.\n\n{PASSAGE}", "The harbour opens"),
    Task(
        "edit code",
        f"Rename the variable total to revenue.\n\n```python\n{CODE}```",
        "```python\ndef summarise(orders):\n    revenue",
    ),
    Task("a story, greedy", STORY, tokens=160),
    Task("a story, sampled", STORY, tokens=160, temperature=0.8),
    Task("16 stories, sampled", STORY, tokens=64, temperature=0.8, streams=16),
]


async def rate(server: BenchmarkServer, task: Task, seed: int) -> float:
    """Tokens a second of the whole request. The prompt is not in the cache."""
    # Another first line for each round keeps the prefix cache out of it.
    prompt = f"<|im_start|>user\nRequest {seed}. {task.asked}<|im_end|>\n<|im_start|>assistant\n{task.begun}"
    options = {"max_tokens": task.tokens, "temperature": task.temperature, "ignore_eos": True, "seed": seed}
    began = time.perf_counter()
    reply = await server.client.generate(prompt, n=task.streams, **options)
    return reply.usage.completion_tokens / (time.perf_counter() - began)


async def drafted_and_accepted(server: BenchmarkServer) -> list[float]:
    async with aiohttp.request("GET", f"{server.url}/metrics") as reply:
        text = await reply.text()
    return [float(re.search(rf"_num_{kind}_tokens_total{{.*}} (\S+)", text)[1]) for kind in ("draft", "accepted")]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=7)
    args, flags = parser.parse_known_args()
    guessing = ["--speculative-config", json.dumps(CONFIG)]
    async with launched([MODEL, *flags]) as plain, launched([MODEL, *guessing, *flags]) as drafting:
        await asyncio.sleep(5)  # The spare engines import JAX.
        print("| task | without, tokens/s | with | ratio | tokens drafted | right |\n" + "| --- " * 6 + "|")
        for task in TASKS:
            before, rates = await drafted_and_accepted(drafting), {plain: [], drafting: []}
            for seed in range(args.rounds):
                for server in (plain, drafting)[:: 1 if seed % 2 else -1]:
                    rates[server].append(await rate(server, task, seed))
            drafted, right = (
                now - then for now, then in zip(await drafted_and_accepted(drafting), before, strict=True)
            )
            ratios = [faster / slower for slower, faster in zip(*rates.values(), strict=True)]
            cells = [
                *map(spread, rates.values()),
                spread(ratios, 2),
                f"{drafted:.0f}",
                f"{right / max(drafted, 1):.0%}",
            ]
            print(f"| {task.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
