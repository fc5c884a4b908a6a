"""Installs llama.cpp, alternates it with jaxserve on four workloads, and shows the ratios with a chart.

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
from launch import MODEL, alternating, launched, print_header, print_row, ratios, spread

from jaxserve.bench import load, prompts, report, senders


class Workload(NamedTuple):
    streams: int
    prompt: int
    output: int
    prefix: int = 0  # All streams share this many tokens before the prompt, and the server has seen them.

    def __str__(self) -> str:
        shared = f"{self.prefix} cached + " if self.prefix else ""
        return f"{self.streams} x ({shared}{self.prompt} in, {self.output} out)"


WORKLOADS = [Workload(1, 64, 128), Workload(16, 128, 128), Workload(4, 1024, 16), Workload(16, 16, 32, prefix=1024)]
# Each is tried once on every workload, and llama.cpp runs each workload with the one that was fastest on it.
SETTINGS = [
    "--flash-attn on",
    "--flash-attn off",
    "--flash-attn on --kv-unified",
    "--flash-attn off --kv-unified",
    "--flash-attn on --ubatch-size 128",
    "--flash-attn off --ubatch-size 128",
    "--flash-attn on --cache-type-k f32 --cache-type-v f32",
]
Rates = dict[Workload, list[float]]  # Output tokens a second, in each round.


async def complete(url: str, **fields: object) -> str:
    async with aiohttp.request("POST", f"{url}/v1/completions", json={"temperature": 0, **fields}) as reply:
        reply.raise_for_status()
        return (await reply.json())["choices"][0]["text"]


async def measure(url: str, workload: Workload, seed: int, *, is_peer: bool = False) -> float:
    """Returns output tokens a second, from the first request to the last token."""
    streams, length, output, prefix = workload
    extra_prompt, *batch = prompts.random_prompts(1 + streams, length, prefix, random.Random(seed), text=False)
    warm_up_prompt = extra_prompt[: prefix + 8]
    await complete(url, prompt=warm_up_prompt, max_tokens=2)
    if prefix and is_peer:
        await peer.cache_in_every_slot(url, warm_up_prompt)
    async with senders.over_http(f"{url}/v1", {"temperature": 0, "ignore_eos": True}) as (_, send):
        timings = await load.run(send, batch, output, timeout=600)
    summary = report.summarise(timings, output)
    read_all_input = summary["total_input_tokens"] == streams * (prefix + length)
    made_all_output = summary["total_output_tokens"] == streams * output
    if not (read_all_input and made_all_output):
        raise SystemExit(f"{url} did not do the work of {workload}:\n{report.table(summary)}")
    return summary["output_throughput"]


async def measure_peer(folder: Path, settings: str, workload: Workload, seed: int) -> float:
    async with peer.started(folder, settings) as url:
        return await measure(url, workload, seed, is_peer=True)


async def best_settings(folder: Path) -> dict[Workload, str]:
    """Returns llama.cpp's fastest settings for each workload. The trials are saved in `folder`, and run only once."""
    trials_path = folder / "settings.json"
    if not trials_path.exists():
        trials = {}
        for workload in WORKLOADS:
            rates = {settings: await measure_peer(folder, settings, workload, 0) for settings in SETTINGS}
            print(f"llama.cpp on {workload}: {rates}", file=sys.stderr)
            trials[str(workload)] = rates
        trials_path.write_text(json.dumps(trials, indent=1))
    trials = json.loads(trials_path.read_text())
    best = {}
    for workload in WORKLOADS:
        rates = trials[str(workload)]
        best[workload] = max(rates, key=rates.get)
    return best


async def check_same_model(folder: Path, our_url: str) -> None:
    request = {"prompt": "The capital of France is", "max_tokens": 6}
    async with peer.started(folder, SETTINGS[0]) as peer_url:
        texts = {await complete(url, **request) for url in (peer_url, our_url)}
    if len(texts) > 1:
        raise SystemExit(f"the two do not run the same model: {texts}")


async def compare(folder: Path, settings: dict[Workload, str], rounds: int) -> tuple[Rates, Rates]:
    """Returns jaxserve's rates and llama.cpp's."""
    ours: Rates = {workload: [] for workload in WORKLOADS}
    theirs: Rates = {workload: [] for workload in WORKLOADS}
    async with launched([MODEL, "--device=cpu", "--dtype=bfloat16"]) as server:
        await check_same_model(folder, server.url)
        await asyncio.sleep(5)  # The standby engine imports JAX.
        seed = 0
        for round_index in range(rounds):
            for workload in WORKLOADS:
                seed += 1
                for name in alternating(["jaxserve", "llama.cpp"], round_index):
                    if name == "jaxserve":
                        ours[workload].append(await measure(server.url, workload, seed))
                    else:
                        theirs[workload].append(await measure_peer(folder, settings[workload], workload, seed))
                latest = f"{ours[workload][-1]} against {theirs[workload][-1]}"
                print(f"round {round_index + 1}, {workload}: {latest}", file=sys.stderr)
    return ours, theirs


def draw_chart(ours: Rates, theirs: Rates, machine: str, path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10})
    figure, axes = plt.subplots(figsize=(8.4, 2.9), layout="constrained")
    largest = 1.0
    for workload in reversed(WORKLOADS):
        speedups = ratios(ours[workload], theirs[workload])
        median = statistics.median(speedups)
        largest = max(largest, *speedups)
        whiskers = [[median - min(speedups)], [max(speedups) - median]]
        colour = "#7fb2e0" if median >= 1 else "#e59a8a"
        axes.barh(str(workload), median, 0.6, xerr=whiskers, capsize=3, color=colour)
        our_rate = statistics.median(ours[workload])
        their_rate = statistics.median(theirs[workload])
        label = f"{median:.2f}   ({our_rate:.3g} against {their_rate:.3g})"
        axes.text(max(1, *speedups) + 0.06, str(workload), label, va="center")
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    axes.set(xlim=(0, 1.55 * largest), xlabel="output tokens/s over llama.cpp's: median and range")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"SmolLM2-135M in bfloat16, on {machine}", fontsize=10)
    metadata = {"Date": None, "Creator": None} if path.suffix == ".svg" else None
    figure.savefig(path, metadata=metadata)


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model_name = re.search(r"model name\s*: (.*)", cpuinfo)
    cpu = model_name[1] if model_name else os.uname().machine
    best_first = ("amx_bf16", "avx512_bf16", "avx512f", "avx2", "asimd")
    instructions = next((name for name in best_first if name in cpuinfo), "sse2")
    return f"{peer.CORES} cores of {cpu} with {instructions.upper()}"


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

    machine = describe_machine()
    print(f"{machine}; medians of {args.rounds} rounds, with their range\n")
    print_header("streams and tokens", "jaxserve", "llama.cpp", "ratio", "llama.cpp's best settings")
    for workload in WORKLOADS:
        speedups = ratios(ours[workload], theirs[workload])
        cells = [spread(ours[workload], 1), spread(theirs[workload], 1), spread(speedups, 2)]
        print_row(workload, *cells, f"`{settings[workload]}`")
    cached_over_uncached = ratios(ours[WORKLOADS[3]], ours[WORKLOADS[1]])
    print(f"\nOurs on the cached prefix over ours in the second row: {spread(cached_over_uncached, 2)}")
    for path in args.chart:
        draw_chart(ours, theirs, machine, path)


if __name__ == "__main__":
    asyncio.run(main())
