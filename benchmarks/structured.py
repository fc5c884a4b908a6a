"""Measures what a JSON schema costs: in tokens a second at 16 streams, in a first token, and in the host's work.

The loads alternate on one server, and each ratio is taken within a round. Other arguments go to the server.
"""

import argparse
import asyncio
import json
import statistics
import time
from collections import defaultdict
from typing import Any

from launch import MODEL, BenchmarkServer, alternating, launched, print_header, print_row, ratios, spread

from jaxserve import Reply
from jaxserve.config.settings import Config
from jaxserve.engine.scheduler.grammar_masks import GrammarPool
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve.grammars import lark
from jaxserve.grammars.matching import open_vocabulary
from jaxserve.grammars.spec import GrammarPart, GrammarSpec
from jaxserve.ipc.messages import EngineRequest, SamplingOptions

STREAMS = 16
OUTPUT_TOKENS = 128
FIELDS = {
    "name": {"type": "string"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["crew", "cook", "captain"]},
    "towns": {"type": "array", "items": {"type": "string", "maxLength": 24}, "maxItems": 3},
}
PERSON = {"type": "object", "properties": FIELDS, "required": [*FIELDS], "additionalProperties": False}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 20}  # No reply can end early, so all loads are equal.
CHAT = [{"role": "user", "content": "List a ship's crew in JSON, each with a name, an age, a role and home towns."}]


async def run_load(server: BenchmarkServer, num_structured: int, seed: int) -> tuple[float, list[Reply]]:
    """Runs the streams, the first `num_structured` with the schema. Returns tokens a second and the replies."""
    stream_options = [{"guided_json": SCHEMA}] * num_structured + [{"ignore_eos": True}] * (STREAMS - num_structured)
    began = time.perf_counter()
    requests = [
        server.client.generate(CHAT, max_tokens=OUTPUT_TOKENS, temperature=0.8, seed=seed * STREAMS + index, **options)
        for index, options in enumerate(stream_options)
    ]
    replies = await asyncio.gather(*requests)
    seconds = time.perf_counter() - began
    num_tokens = sum(len(reply.token_ids) for reply in replies)
    return num_tokens / seconds, replies


async def first_token_ms(server: BenchmarkServer, schema: dict[str, Any] | None) -> float:
    began = time.perf_counter()
    await server.client.generate(CHAT, max_tokens=1, guided_json=schema)
    return 1e3 * (time.perf_counter() - began)


def time_masks(replies: list[Reply]) -> list[float]:
    """Replays the replies through the engine's own grammar code, and returns the microseconds of each token's mask."""
    vocabulary = open_model(Config(model=MODEL)).vocabulary
    spec = GrammarSpec((GrammarPart("json", json.dumps(SCHEMA), ""),))
    grammar = lark.write(spec, open_vocabulary(vocabulary))
    pool = GrammarPool()
    pool.set_vocabulary(vocabulary)
    microseconds = []
    for reply in replies:
        request = EngineRequest(0, [], [], OUTPUT_TOKENS, frozenset(), SamplingOptions(), grammar=grammar)
        state = pool.state_for(request)
        pool.collect(wait=60)
        for length in range(len(reply.token_ids)):
            began = time.perf_counter()
            state.masks(reply.token_ids[:length], [])
            microseconds.append(1e6 * (time.perf_counter() - began))
    return microseconds


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=7)
    args, flags = parser.parse_known_args()
    rates: dict[int, list[float]] = {0: [], 1: [], STREAMS: []}  # By the number of streams with the schema.
    first_tokens: dict[str, list[float]] = defaultdict(list)
    structured_replies = []
    async with launched([MODEL, *flags]) as server:
        await asyncio.sleep(5)  # The standby engine imports JAX.
        await first_token_ms(server, None)
        first_tokens["the server's first schema"].append(await first_token_ms(server, SCHEMA))
        for round_index in range(args.rounds):
            new_schema = SCHEMA | {"minItems": 21 + round_index}
            first_tokens["no schema"].append(await first_token_ms(server, None))
            first_tokens["a new schema"].append(await first_token_ms(server, new_schema))
            first_tokens["a schema seen before"].append(await first_token_ms(server, new_schema))
            for num_structured in alternating(rates, round_index):
                rate, replies = await run_load(server, num_structured, seed=round_index)
                rates[num_structured].append(rate)
                structured_replies += replies[:num_structured]

    print_header(f"of {STREAMS} streams, those with the schema", "tokens/s", "over none")
    for num_structured, measured in rates.items():
        print_row(num_structured, spread(measured), spread(ratios(measured, rates[0]), 2))
    print()
    print_header("request", "first token, ms")
    for name, measured in first_tokens.items():
        print_row(name, spread(measured))
    microseconds = time_masks(structured_replies)
    mean = statistics.mean(microseconds)
    median = statistics.median(microseconds)
    p99 = statistics.quantiles(microseconds, n=100)[-1]
    print(f"\nA mask: mean {mean:.0f} µs, median {median:.0f}, 99th percentile {p99:.0f}")


if __name__ == "__main__":
    asyncio.run(main())
