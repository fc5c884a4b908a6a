"""Measures what a JSON schema costs: in tokens a second at 16 streams, in a first token, and in the host's work.

One server takes the loads in turn, and each ratio is taken within a round. Other arguments go to the server.
"""

import argparse
import asyncio
import json
import statistics
import time

from launch import MODEL, BenchmarkServer, launched, spread

from jaxserve import Reply
from jaxserve.config.settings import Config
from jaxserve.engine.scheduler.grammar_masks import GrammarPool
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve.grammars import lark
from jaxserve.grammars.matching import open_vocabulary
from jaxserve.grammars.spec import GrammarPart, GrammarSpec
from jaxserve.ipc.messages import EngineRequest, SamplingOptions

STREAMS, OUTPUT = 16, 128
FIELDS = {
    "name": {"type": "string"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["crew", "cook", "captain"]},
    "towns": {"type": "array", "items": {"type": "string", "maxLength": 24}, "maxItems": 3},
}
PERSON = {"type": "object", "properties": FIELDS, "required": [*FIELDS], "additionalProperties": False}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 20}  # No reply can end early, so all loads are equal.
ASKED = [{"role": "user", "content": "List a ship's crew in JSON, each with a name, an age, a role and home towns."}]


async def load(server: BenchmarkServer, guided: int, seed: int) -> tuple[float, list[Reply]]:
    """Tokens a second, when this many of the streams have the schema."""
    shapes = [{"guided_json": SCHEMA}] * guided + [{"ignore_eos": True}] * (STREAMS - guided)
    began = time.perf_counter()
    replies = await asyncio.gather(
        *(
            server.client.generate(ASKED, max_tokens=OUTPUT, temperature=0.8, seed=seed * STREAMS + index, **shape)
            for index, shape in enumerate(shapes)
        )
    )
    return sum(len(reply.token_ids) for reply in replies) / (time.perf_counter() - began), replies


async def first_token(server: BenchmarkServer, schema: dict | None) -> float:
    began = time.perf_counter()
    await server.client.generate(ASKED, max_tokens=1, guided_json=schema)
    return 1e3 * (time.perf_counter() - began)


def mask_times(replies: list[Reply]) -> list[float]:
    """Microseconds for each token, when these replies are taken through the engine's own code again."""
    vocabulary, guides, times = open_model(Config(model=MODEL)).vocabulary, GrammarPool(), []
    grammar = lark.write(GrammarSpec((GrammarPart("json", json.dumps(SCHEMA), ""),)), open_vocabulary(vocabulary))
    guides.set_vocabulary(vocabulary)
    for reply in replies:
        guide = guides.state_for(EngineRequest(0, [], [], OUTPUT, frozenset(), SamplingOptions(), grammar=grammar))
        guides.collect(wait=60)
        for count in range(len(reply.token_ids)):
            began = time.perf_counter()
            guide.masks(reply.token_ids[:count], [])
            times.append(1e6 * (time.perf_counter() - began))
    return times


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=7)
    args, flags = parser.parse_known_args()
    rates, replies = {0: [], 1: [], STREAMS: []}, []
    async with launched([MODEL, *flags]) as server:
        await asyncio.sleep(5)  # The spare engine imports JAX.
        await first_token(server, None)
        firsts = {"the server's first schema": [await first_token(server, SCHEMA)]}
        for index in range(args.rounds):
            own = SCHEMA | {"minItems": 21 + index}
            for name, schema in (("no schema", None), ("a new schema", own), ("a schema seen before", own)):
                firsts.setdefault(name, []).append(await first_token(server, schema))
            for guided in [*rates][:: 1 if index % 2 else -1]:
                rate, made = await load(server, guided, index)
                rates[guided].append(rate)
                replies += made[:guided]
    print(f"| of {STREAMS} streams, those with the schema | tokens/s | over none |\n| --- | --- | --- |")
    for guided, each in rates.items():
        ratios = [own / free for own, free in zip(each, rates[0], strict=True)]
        print(f"| {guided} | {spread(each)} | {spread(ratios, 2)} |")
    print("\n| request | first token, ms |\n| --- | --- |")
    print("\n".join(f"| {name} | {spread(each)} |" for name, each in firsts.items()))
    times = mask_times(replies)
    figures = statistics.mean(times), statistics.median(times), statistics.quantiles(times, n=100)[-1]
    print("\nA mask: mean {:.0f} µs, median {:.0f}, 99th percentile {:.0f}".format(*figures))


if __name__ == "__main__":
    asyncio.run(main())
