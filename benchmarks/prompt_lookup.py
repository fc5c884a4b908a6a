"""Measures what --speculative-config gains where a reply copies its prompt, and what it costs where drafts miss.

Two servers alternate, and each ratio is taken within a round. Arguments that this script does not know go to both.
"""

import argparse
import asyncio
import json
import textwrap
import time
from typing import NamedTuple

from launch import MODEL, BenchmarkServer, alternating, launched, print_header, print_row, ratios, spread

SPECULATIVE_CONFIG = {"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_max": 4, "prompt_lookup_min": 2}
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
    instruction: str
    reply_start: str = ""  # Without this, so small a model may do something else.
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


async def measure_throughput(server: BenchmarkServer, task: Task, seed: int) -> float:
    """Returns output tokens a second over the whole request, with a prompt that is not in the prefix cache."""
    message = f"Request {seed}. {task.instruction}"  # It starts differently in each round.
    prompt = f"<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n{task.reply_start}"
    options = {"max_tokens": task.tokens, "temperature": task.temperature, "ignore_eos": True, "seed": seed}
    began = time.perf_counter()
    reply = await server.client.generate(prompt, n=task.streams, **options)
    return reply.usage.completion_tokens / (time.perf_counter() - began)


async def count_tokens(server: BenchmarkServer, kind: str) -> float:
    """Returns the server's count so far of "draft" or "accepted" tokens."""
    return await server.total(f"vllm:spec_decode_num_{kind}_tokens_total")


async def compare(task: Task, plain: BenchmarkServer, speculative: BenchmarkServer, rounds: int) -> None:
    """Runs a task on both servers, and prints its row."""
    drafted_before = await count_tokens(speculative, "draft")
    accepted_before = await count_tokens(speculative, "accepted")
    rates: dict[BenchmarkServer, list[float]] = {plain: [], speculative: []}
    for round_index in range(rounds):
        for server in alternating(rates, round_index):
            rates[server].append(await measure_throughput(server, task, seed=round_index))
    drafted = await count_tokens(speculative, "draft") - drafted_before
    accepted = await count_tokens(speculative, "accepted") - accepted_before
    acceptance_rate = accepted / max(drafted, 1)
    print_row(
        task.name,
        spread(rates[plain]),
        spread(rates[speculative]),
        spread(ratios(rates[speculative], rates[plain]), 2),
        f"{drafted:.0f}",
        f"{acceptance_rate:.0%}",
    )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=7)
    args, flags = parser.parse_known_args()
    speculative_flags = ["--speculative-config", json.dumps(SPECULATIVE_CONFIG)]
    async with launched([MODEL, *flags]) as plain, launched([MODEL, *speculative_flags, *flags]) as speculative:
        await asyncio.sleep(5)  # The standby engines import JAX.
        print_header("task", "without, tokens/s", "with", "ratio", "tokens drafted", "right")
        for task in TASKS:
            await compare(task, plain, speculative, args.rounds)


if __name__ == "__main__":
    asyncio.run(main())
