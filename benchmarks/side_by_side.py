"""Installs llama.cpp, runs it and jaxserve in turn on four workloads, and reports the ratios with a chart.

It needs `scripts/setup peers`, CMake and a C++ compiler, and a machine that is doing nothing else.
"""

import argparse
import asyncio
import json
import os
import random
import re
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import aiohttp
import matplotlib.pyplot as plt
import peer
from launch import MODEL, launched, spread

from jaxserve.bench import load, prompts, report, senders


class Workload(NamedTuple):
    streams: int
    prompt: int
    output: int
    prefix: int = 0  # Tokens before the prompt that all streams share, and that the server has seen.

    def __str__(self) -> str:
        shared = f"{self.prefix} cached + " if self.prefix else ""
        return f"{self.streams} x ({shared}{self.prompt} in, {self.output} out)"


WORKLOADS = [Workload(1, 64, 128), Workload(16, 128, 128), Workload(4, 1024, 16), Workload(16, 16, 32, prefix=1024)]
# Each is tried once on every workload, and the peer runs each workload with the one that was fastest on it.
SETTINGS = [
    "--flash-attn on",
    "--flash-attn off",
    "--flash-attn on --kv-unified",
    "--flash-attn off --kv-unified",
    "--flash-attn on --ubatch-size 128",
    "--flash-attn off --ubatch-size 128",
    "--flash-attn on --cache-type-k f32 --cache-type-v f32",
]
Rates = dict[Workload, list[float]]


async def complete(url: str, **fields: object) -> str:
    async with aiohttp.request("POST", f"{url}/v1/completions", json={"temperature": 0, **fields}) as reply:
        reply.raise_for_status()
        return (await reply.json())["choices"][0]["text"]


async def measure(url: str, workload: Workload, seed: int, *, is_peer: bool = False) -> float:
    """Output tokens a second, from the first request to the last token."""
    streams, length, output, prefix = workload
    first, *made = prompts.random_prompts(1 + streams, length, prefix, random.Random(seed), text=False)
    await complete(url, prompt=first[: prefix + 8], max_tokens=2)
    if prefix and is_peer:
        await peer.cache_in_every_slot(url, first[: prefix + 8])
    async with senders.over_http(f"{url}/v1", {"temperature": 0, "ignore_eos": True}) as (_, send):
        summary = report.summarise(await load.run(send, made, output, timeout=600), output)
    if (summary["total_input_tokens"], summary["total_output_tokens"]) != (
        streams * (prefix + length),
        streams * output,
    ):
        raise SystemExit(f"{url} did not do the work of {workload}:\n{report.table(summary)}")
    return summary["output_throughput"]


async def measure_peer(folder: Path, settings: str, workload: Workload, seed: int) -> float:
    async with peer.started(folder, settings) as url:
        return await measure(url, workload, seed, is_peer=True)


async def best_settings(folder: Path) -> dict[Workload, str]:
    """They are kept in the folder, beside the build."""
    if not (kept := folder / "settings.json").exists():
        trials = {}
        for workload in WORKLOADS:
            trials[str(workload)] = {each: await measure_peer(folder, each, workload, 0) for each in SETTINGS}
            print(f"llama.cpp on {workload}: {trials[str(workload)]}", file=sys.stderr)
        kept.write_text(json.dumps(trials, indent=1))
    trials = json.loads(kept.read_text())
    return {workload: max(trials[str(workload)], key=trials[str(workload)].get) for workload in WORKLOADS}


async def compare(folder: Path, settings: dict[Workload, str], rounds: int) -> tuple[Rates, Rates]:
    ours, theirs = ({workload: [] for workload in WORKLOADS} for _ in range(2))
    async with launched([MODEL, "--device=cpu", "--dtype=bfloat16"]) as server:
        async with peer.started(folder, SETTINGS[0]) as url:
            asked = {"prompt": "The capital of France is", "max_tokens": 6}
            if len(texts := {await complete(each, **asked) for each in (url, server.url)}) > 1:
                raise SystemExit(f"the two do not run the same model: {texts}")
        await asyncio.sleep(5)  # The spare engine imports JAX.
        for index in range(rounds):
            for at, workload in enumerate(WORKLOADS):
                seed = 1 + index * len(WORKLOADS) + at
                for rates in (ours, theirs)[:: 1 if index % 2 else -1]:
                    run = (
                        measure(server.url, workload, seed)
                        if rates is ours
                        else measure_peer(folder, settings[workload], workload, seed)
                    )
                    rates[workload].append(await run)
                print(
                    f"round {index + 1}, {workload}: {ours[workload][-1]} against {theirs[workload][-1]}",
                    file=sys.stderr,
                )
    return ours, theirs


def over(upper: list[float], lower: list[float]) -> list[float]:
    return [above / below for above, below in zip(upper, lower, strict=True)]


def draw(ours: Rates, theirs: Rates, machine: str, path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10})
    figure, axes = plt.subplots(figsize=(8.4, 2.9), layout="constrained")
    most = 0.0
    for workload in reversed(WORKLOADS):
        ratios = over(ours[workload], theirs[workload])
        middle, most = statistics.median(ratios), max(most, *ratios)
        whiskers = [[middle - min(ratios)], [max(ratios) - middle]]
        axes.barh(str(workload), middle, 0.6, xerr=whiskers, capsize=3, color="#7fb2e0" if middle >= 1 else "#e59a8a")
        rates = " against ".join(f"{statistics.median(each[workload]):.3g}" for each in (ours, theirs))
        axes.text(max(1, *ratios) + 0.06, str(workload), f"{middle:.2f}   ({rates})", va="center")
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    axes.set(xlim=(0, 1.55 * max(most, 1)), xlabel="output tokens/s over llama.cpp's: median and range")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"SmolLM2-135M in bfloat16, on {machine}", fontsize=10)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def describe_machine() -> str:
    info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", info)
    vectors = next((each for each in ("amx_bf16", "avx512_bf16", "avx512f", "avx2", "asimd") if each in info), "sse2")
    return f"{peer.CORES} cores of {name[1] if name else os.uname().machine} with {vectors.upper()}"


async def main() -> None:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=cache / "jaxserve" / "peer", help="for llama.cpp's build")
    parser.add_argument("--chart", type=Path, nargs="+", default=[Path("side-by-side.svg")], help=".svg or .png")
    args = parser.parse_args()
    peer.install(args.folder)
    settings = await best_settings(args.folder)
    ours, theirs = await compare(args.folder, settings, args.rounds)
    print(f"{describe_machine()}; medians of {args.rounds} rounds, with their range\n")
    print("| streams and tokens | jaxserve | llama.cpp | ratio | llama.cpp's best settings |\n" + "| --- " * 5 + "|")
    for each in WORKLOADS:
        cells = spread(ours[each], 1), spread(theirs[each], 1), spread(over(ours[each], theirs[each]), 2)
        print(f"| {each} | {' | '.join(cells)} | `{settings[each]}` |")
    cached = spread(over(ours[WORKLOADS[3]], ours[WORKLOADS[1]]), 2)
    print(f"\nOurs on the cached prefix over ours in the second row: {cached}")
    for path in args.chart:
        draw(ours, theirs, describe_machine(), path)


if __name__ == "__main__":
    asyncio.run(main())
