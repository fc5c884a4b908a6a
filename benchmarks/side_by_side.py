"""Installs OpenVINO GenAI and llama.cpp, alternates them with jaxserve on four workloads, and charts the ratios.

It needs `scripts/setup peers`, CMake and a C++ compiler, and a machine that is doing nothing else.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import statistics
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import aiohttp
import llama_cpp_peer
import matplotlib.pyplot as plt
import openvino_peer
import random_hybrid
from gguf_conversion import MODELS
from launch import CORES, MODEL, alternating, launched, print_header, print_row, ratios, spread

from jaxserve import AsyncClient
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
TRIAL_OUTPUT = 32  # Those trials make at most this many tokens for each stream.
Rates = dict[Workload, list[float]]  # Output tokens a second, in each round.
Measure = Callable[[Workload, int], Awaitable[float]]  # Returns the rate on a workload, with prompts from a seed.
PEERS = ("OpenVINO", "llama.cpp")


async def complete(url: str, **fields: object) -> str:
    async with aiohttp.request("POST", f"{url}/v1/completions", json={"temperature": 0, **fields}) as reply:
        reply.raise_for_status()
        return (await reply.json())["choices"][0]["text"]


def make_prompts(workload: Workload, seed: int) -> tuple[list[int], list[list[int]]]:
    """Returns a prompt to warm up with, which has the shared prefix, and the prompts to time."""
    streams, length, _, prefix = workload
    extra_prompt, *batch = prompts.random_prompts(1 + streams, length, prefix, random.Random(seed), text=False)
    return extra_prompt[: prefix + 8], batch


async def measure_server(url: str, workload: Workload, seed: int, *, is_llama_cpp: bool = False) -> float:
    """Returns output tokens a second, from the first request to the last token."""
    streams, length, output, prefix = workload
    warm_up_prompt, batch = make_prompts(workload, seed)
    await complete(url, prompt=warm_up_prompt, max_tokens=2)
    if prefix and is_llama_cpp:
        await llama_cpp_peer.cache_in_every_slot(url, warm_up_prompt)
    async with senders.over_http(f"{url}/v1", {"temperature": 0, "ignore_eos": True}) as (_, send):
        timings = await load.run(send, batch, output, timeout=600)
    summary = report.summarise(timings, output)
    read_all_input = summary["total_input_tokens"] == streams * (prefix + length)
    made_all_output = summary["total_output_tokens"] == streams * output
    if not (read_all_input and made_all_output):
        raise SystemExit(f"{url} did not do the work of {workload}:\n{report.table(summary)}")
    return summary["output_throughput"]


async def measure_llama_cpp(folder: Path, model: str, settings: str, workload: Workload, seed: int) -> float:
    async with llama_cpp_peer.started(folder, model, settings) as url:
        return await measure_server(url, workload, seed, is_llama_cpp=True)


async def measure_openvino(openvino: openvino_peer.OpenVino, workload: Workload, seed: int) -> float:
    warm_up_prompt, batch = make_prompts(workload, seed)
    await openvino.generate([warm_up_prompt], 2)
    outputs, seconds = await openvino.generate(batch, workload.output)
    if [len(output) for output in outputs] != [workload.output] * workload.streams:
        raise SystemExit(f"OpenVINO did not do the work of {workload}")
    return workload.streams * workload.output / seconds


async def best_settings(folder: Path, model: str, workloads: list[Workload]) -> dict[Workload, str]:
    """Returns llama.cpp's fastest settings for each workload. The trials are saved in `folder`, and run only once."""
    trials_path = folder / f"{Path(model).name}-settings.json"
    trials = json.loads(trials_path.read_text()) if trials_path.exists() else {}
    best = {}
    for workload in workloads:
        if str(workload) not in trials:
            shortened = workload._replace(output=min(workload.output, TRIAL_OUTPUT))
            rates = {each: await measure_llama_cpp(folder, model, each, shortened, 0) for each in SETTINGS}
            print(f"llama.cpp on {workload}: {rates}", file=sys.stderr)
            trials[str(workload)] = rates
            trials_path.write_text(json.dumps(trials, indent=1))
        rates = trials[str(workload)]
        best[workload] = max(rates, key=rates.get)
    return best


async def start_llama_cpp(folder: Path, model: str, workloads: list[Workload], our_url: str) -> Measure:
    """Checks that it runs our model, and tunes it. It is started anew for each measurement."""
    request = {"prompt": "The capital of France is", "max_tokens": 6}
    async with llama_cpp_peer.started(folder, model, SETTINGS[0]) as peer_url:
        texts = {await complete(url, **request) for url in (peer_url, our_url)}
    if len(texts) > 1:
        raise SystemExit(f"llama.cpp does not run the same model: {texts}")
    settings = await best_settings(folder, model, workloads)
    for workload in workloads:
        print(f"llama.cpp's best settings on {workload}: {settings[workload]}")
    return lambda workload, seed: measure_llama_cpp(folder, model, settings[workload], workload, seed)


async def check_openvino(openvino: openvino_peer.OpenVino, ours: AsyncClient) -> None:
    """Checks that it runs our model. It also runs every size of batch once, since it prepares kernels on first use."""
    prompt = await ours.tokenize("The capital of France is")
    [their_tokens], _ = await openvino.generate([prompt], 2)
    our_tokens = (await ours.generate(prompt, max_tokens=2, temperature=0)).token_ids
    if their_tokens != list(our_tokens):
        raise SystemExit(f"OpenVINO does not run the same model: it gave {their_tokens}, and jaxserve {our_tokens}")
    for workload in WORKLOADS:
        await measure_openvino(openvino, workload._replace(prompt=min(workload.prompt, 32), output=4, prefix=0), seed=0)


async def compare(
    folder: Path, model: str, peers: list[str], workloads: list[Workload], rounds: int
) -> dict[str, Rates]:
    """Returns the rates of jaxserve and of each peer."""
    async with contextlib.AsyncExitStack() as stack:
        server = await stack.enter_async_context(launched([model, "--device=cpu", "--dtype=bfloat16"]))
        await asyncio.sleep(5)  # The standby engine imports JAX.
        measures: dict[str, Measure] = {}
        if "OpenVINO" in peers:
            openvino = await stack.enter_async_context(openvino_peer.started(folder, model))
            await check_openvino(openvino, server.client)
            measures["OpenVINO"] = partial(measure_openvino, openvino)
        measures["jaxserve"] = partial(measure_server, server.url)  # It runs next to both peers in each round.
        if "llama.cpp" in peers:
            measures["llama.cpp"] = await start_llama_cpp(folder, model, workloads, server.url)

        rates: dict[str, Rates] = {name: {workload: [] for workload in workloads} for name in ["jaxserve", *peers]}
        seed = 0
        for round_index in range(rounds):
            for workload in workloads:
                seed += 1
                for name in alternating(measures, round_index):
                    rates[name][workload].append(await measures[name](workload, seed))
                latest = ", ".join(f"{name} {rates[name][workload][-1]:.1f}" for name in rates)
                print(f"round {round_index + 1}, {workload}: {latest}", file=sys.stderr)
    return rates


def faster_peer(peers: dict[str, Rates], workload: Workload) -> str:
    return max(peers, key=lambda name: statistics.median(peers[name][workload]))


def draw_chart(ours: Rates, peers: dict[str, Rates], title: str, path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10})
    figure, axes = plt.subplots(figsize=(8.4, 2.9), layout="constrained")
    largest = 1.0
    for workload in reversed(ours):
        peer = faster_peer(peers, workload)
        theirs = peers[peer]
        speedups = ratios(ours[workload], theirs[workload])
        median = statistics.median(speedups)
        largest = max(largest, *speedups)
        whiskers = [[median - min(speedups)], [max(speedups) - median]]
        colour = "#7fb2e0" if median >= 1 else "#e59a8a"
        axes.barh(str(workload), median, 0.6, xerr=whiskers, capsize=3, color=colour)
        our_rate = statistics.median(ours[workload])
        their_rate = statistics.median(theirs[workload])
        label = f"{median:.2f}   ({our_rate:.3g} against {peer}'s {their_rate:.3g})"
        axes.text(max(1, *speedups) + 0.06, str(workload), label, va="center")
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    axes.set(xlim=(0, 1.85 * largest), xlabel="output tokens/s over the faster peer's: median and range")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=10)
    metadata = {"Date": None, "Creator": None} if path.suffix == ".svg" else None
    figure.savefig(path, metadata=metadata)


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model_name = re.search(r"model name\s*: (.*)", cpuinfo)
    cpu = model_name[1] if model_name else os.uname().machine
    best_first = ("amx_bf16", "avx512_bf16", "avx512f", "avx2", "asimd")
    instructions = next((name for name in best_first if name in cpuinfo), "sse2")
    return f"{CORES} cores of {cpu} with {instructions.upper()}"


async def main() -> None:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", default=MODEL, help=f"llama.cpp can run {', '.join(MODELS)}")
    parser.add_argument("--workloads", type=int, default=len(WORKLOADS), help="run only the first so many")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--folder", type=Path, default=cache / "jaxserve" / "peer", help="where the peers are kept")
    parser.add_argument("--python", default=sys.executable, help="the interpreter for OpenVINO's environment")
    parser.add_argument("--chart", type=Path, nargs="+", default=[Path("side-by-side.svg")], help=".svg or .png")
    args = parser.parse_args()
    if "llama.cpp" in args.peers and args.model not in MODELS:
        parser.error(f"{args.model} cannot be converted for llama.cpp; add --peers OpenVINO")
    if args.model == random_hybrid.NAME:
        args.model = str(random_hybrid.write(args.folder / args.model))
    if "llama.cpp" in args.peers:
        llama_cpp_peer.install(args.folder, args.model)
    if "OpenVINO" in args.peers:
        openvino_peer.install(args.folder, args.model, args.python)
    peers = await compare(args.folder, args.model, args.peers, WORKLOADS[: args.workloads], args.rounds)
    ours = peers.pop("jaxserve")

    title = f"{Path(args.model).name} in 16 bits, on {describe_machine()}"
    print(f"{title}; medians of {args.rounds} rounds, with their range\n")
    print_header("streams and tokens", "jaxserve", *peers, *(f"over {name}" for name in peers))
    for workload in ours:
        rates = [spread(each[workload], 1) for each in (ours, *peers.values())]
        speedups = [spread(ratios(ours[workload], theirs[workload]), 2) for theirs in peers.values()]
        print_row(workload, *rates, *speedups)
    for path in args.chart:
        draw_chart(ours, peers, title, path)


if __name__ == "__main__":
    asyncio.run(main())
