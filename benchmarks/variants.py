"""Measures what `-q int8`, an fp8 KV cache and LoRA cost in perplexity, memory and speed, on servers that alternate.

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
from launch import MODEL, launched, print_header, print_row, spread
from safetensors.numpy import save_file

from jaxserve import AsyncClient
from jaxserve.checkpoint import hub
from jaxserve.checkpoint.configs import read_model_config

FLAGS = ["--dtype=bfloat16", "--max-model-len=1024", "--max-num-seqs=16", "--max-num-batched-tokens=64"]
WINDOW_TOKENS = 512
NUM_WINDOWS = 16
LORA_RANK = 16
ADAPTER_NAMES = ("a", "b", "c", "d")
OUTPUT_TOKENS = 64
STREAM_COUNTS = (1, 16)


def write_adapter(folder: Path, model: str, seed: int) -> None:
    """Writes a LoRA adapter with random weights for all seven projections of every layer."""
    rng = np.random.default_rng(seed)
    checkpoint = hub.locate(model, None, None, hub.CONFIG_FILES).folder
    tensors = {}
    for module, (out_features, in_features) in read_model_config(checkpoint).linear_shapes().items():
        if module == "lm_head":
            continue
        shapes = {"lora_A": (LORA_RANK, in_features), "lora_B": (out_features, LORA_RANK)}
        for factor, shape in shapes.items():
            tensors[f"base_model.model.{module}.{factor}.weight"] = rng.normal(0, 0.01, shape).astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": LORA_RANK}))


async def perplexity(client: AsyncClient) -> float:
    """Returns the perplexity of the interpreter's own Python language reference, in windows spread over all of it."""
    text = "\n".join(topics[name] for name in sorted(topics))
    token_ids = await client.tokenize(text)
    logprobs = []
    for start in np.linspace(0, len(token_ids) - WINDOW_TOKENS, NUM_WINDOWS, dtype=int):
        window = token_ids[start : start + WINDOW_TOKENS]
        reply = await client.generate(window, max_tokens=1, prompt_logprobs=0)
        logprobs += [token.logprob for token in reply.prompt_logprobs[1:]]
    return math.exp(-statistics.fmean(logprobs))


async def measure_throughput(client: AsyncClient, streams: int, rng: random.Random) -> float:
    """Returns output tokens a second. The streams are spread evenly over the server's adapters, if it has any."""
    info = await client.model_info()
    models = list(info.adapters) or [None]
    began = time.perf_counter()
    requests = []
    for index in range(streams):
        prompt = rng.choices(range(1000), k=16)
        model = models[index % len(models)]
        requests.append(client.generate(prompt, model=model, max_tokens=OUTPUT_TOKENS, temperature=0, ignore_eos=True))
    await asyncio.gather(*requests)
    return streams * OUTPUT_TOKENS / (time.perf_counter() - began)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    args, flags = parser.parse_known_args()
    rng = random.Random(0)
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        lora_flags = ["--enable-lora", "--lora-modules"]
        for seed, name in enumerate(ADAPTER_NAMES):
            write_adapter(folder / name, args.model, seed)
            lora_flags.append(f"{name}={folder / name}")
        variants = {
            "16 bits": [],
            "-q int8": ["-q=int8"],
            "--kv-cache-dtype fp8": ["--kv-cache-dtype=fp8"],
            "four adapters": lora_flags,
        }
        servers = {}
        for label, variant_flags in variants.items():
            servers[label] = await stack.enter_async_context(launched([args.model, *FLAGS, *flags, *variant_flags]))

        rates: dict[tuple[str, int], list[float]] = {
            (label, streams): [] for streams in STREAM_COUNTS for label in servers
        }
        for round_index in range(1 + args.rounds):
            for label, streams in rates:
                rate = await measure_throughput(servers[label].client, streams, rng)
                if round_index > 0:  # The first round is a warm-up.
                    rates[label, streams].append(rate)

        print_header("server", "perplexity", "weights", "1 stream, tokens/s", "16 streams, tokens/s")
        for label, server in servers.items():
            quality = ""
            if "--enable-lora" not in variants[label]:
                quality = f"{await perplexity(server.client):.3f}"
            weights = await server.wait_for_log(r"holds (.*) of weights")
            speeds = [spread(rates[label, streams], 1) for streams in STREAM_COUNTS]
            print_row(label, quality, weights, *speeds)


if __name__ == "__main__":
    asyncio.run(main())
