"""What `-q int8` and adapters cost: perplexity, memory and speed beside the plain model, with the servers taking turns.

Arguments that this script does not know go to the servers.
"""

import argparse
import asyncio
import contextlib
import json
import math
import random
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from launch import MODEL, launched, spread
from safetensors.numpy import save_file

from jaxserve import AsyncClient
from jaxserve.checkpoint import hub
from jaxserve.checkpoint.configs import read_model_config

WINDOW, WINDOWS, RANK, OUTPUT = 512, 16, 16, 64


def write_adapter(folder: Path, model: str, seed: int) -> None:
    """Random factors for all seven matrices of every layer."""
    rng, tensors = np.random.default_rng(seed), {}
    for name, (out, inputs) in (
        read_model_config(hub.locate(model, None, None, hub.CONFIG_FILES).folder).linear_shapes().items()
    ):
        for letter, shape in (("A", (RANK, inputs)), ("B", (out, RANK))) if name != "lm_head" else ():
            tensors[f"base_model.model.{name}.lora_{letter}.weight"] = rng.normal(0, 0.01, shape).astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK}))


async def perplexity(client: AsyncClient) -> float:
    """Of the Python language reference that comes with the interpreter, in windows spread over all of it."""
    ids, logprobs = await client.tokenize("\n".join(topics[name] for name in sorted(topics))), []
    for start in np.linspace(0, len(ids) - WINDOW, WINDOWS, dtype=int):
        reply = await client.generate(ids[start : start + WINDOW], max_tokens=1, prompt_logprobs=0)
        logprobs += [each.logprob for each in reply.prompt_logprobs[1:]]
    return math.exp(-statistics.fmean(logprobs))


async def rate(client: AsyncClient, streams: int, names: list[str | None], rng: random.Random) -> float:
    began, asked = time.perf_counter(), {"max_tokens": OUTPUT, "temperature": 0, "ignore_eos": True}
    prompts = [rng.choices(range(1000), k=16) for _ in range(streams)]
    await asyncio.gather(
        *(client.generate(each, model=names[at % len(names)], **asked) for at, each in enumerate(prompts))
    )
    return streams * OUTPUT / (time.perf_counter() - began)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    args, flags = parser.parse_known_args()
    common = [
        args.model,
        "--dtype=bfloat16",
        "--max-model-len=1024",
        "--max-num-seqs=16",
        "--max-num-batched-tokens=64",
    ]
    async with contextlib.AsyncExitStack() as stack:
        folder, rng = Path(stack.enter_context(tempfile.TemporaryDirectory())), random.Random(0)
        for seed, name in enumerate("abcd"):
            write_adapter(folder / name, args.model, seed)
        adapted = ["--enable-lora", "--lora-modules", *(f"{name}={folder / name}" for name in "abcd")]
        servers = {
            label: await stack.enter_async_context(launched([*common, *flags, *own]))
            for label, own in (("16 bits", []), ("-q int8", ["-q=int8"]), ("four adapters", adapted))
        }
        rates: dict[tuple[str, int], list[float]] = {(label, streams): [] for streams in (1, 16) for label in servers}
        for _ in range(args.rounds + 1):
            for (label, streams), measured in rates.items():
                client = servers[label].client
                measured.append(await rate(client, streams, [*(await client.model_info()).adapters] or [None], rng))
        print("| server | perplexity | weights | 1 stream, tokens/s | 16 streams, tokens/s |\n" + "| --- " * 5 + "|")
        for label, server in servers.items():
            quality = "" if "adapters" in label else f"{await perplexity(server.client):.3f}"
            speeds = " | ".join(spread(rates[label, streams][1:], 1) for streams in (1, 16))
            print(
                f"| {label} | {quality} | {await server.wait_for_log(r'holds (.*) of weights')} | {speeds} |",
                flush=True,
            )


if __name__ == "__main__":
    asyncio.run(main())
