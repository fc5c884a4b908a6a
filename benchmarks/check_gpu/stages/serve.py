"""Starts a real server on Llama-3.1-8B with made-up weights, loads it with `jaxserve bench`, and kills its engine."""

import asyncio
import itertools
import json
import os
import re
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple

from launch import BenchmarkServer, launched

from check_gpu.check import Check
from check_gpu.llama import least_seconds, model_folder
from check_gpu.report import Figure
from jaxserve.checkpoint.configs import read_model_config
from jaxserve.models.model_config import ModelConfig
from jaxserve_sharding.gpus import Gpu

_OPEN_STREAMS = 8  # When the engine is killed.
_STREAM_TOKENS = 1000


class _Workload(NamedTuple):
    streams: int
    requests: int
    prompt: int
    reply: int


_FULL = [_Workload(1, 4, 128, 256), _Workload(32, 64, 1000, 250), _Workload(256, 256, 1000, 1000)]
_TOY = [_Workload(2, 4, 16, 8)]
_TOY_FLAGS = ["--max-model-len=2048", "--max-num-seqs=8", "--max-num-batched-tokens=16"]


def measure(check: Check) -> None:
    asyncio.run(_measure(check))


def measure_recovery(check: Check) -> None:
    asyncio.run(_measure_recovery(check))


def _server_arguments(check: Check) -> list[str]:
    folder = model_folder(check)
    tokenizer = _write_tokenizer(check.scratch, read_model_config(folder).spec.vocab_size)
    flags = ["--load-format=dummy", f"--tokenizer={tokenizer}", f"--device={check.device}", "--disable-log-requests"]
    return [str(folder), *flags, *(_TOY_FLAGS if check.toy else [])]


async def _measure(check: Check) -> None:
    model = read_model_config(model_folder(check))
    arguments = _server_arguments(check)
    cached_before = _cached_programs()
    began = time.perf_counter()
    async with launched(arguments, echo=True) as server:
        await server.client.generate([1, 2, 3], max_tokens=1)
        compiled = f"{_cached_programs() - cached_before} programs compiled, and the rest from the cache"
        check.record(f"start to first token, with {compiled}", Figure(time.perf_counter() - began, "s"))
        check.record("the engine", Figure(await server.wait_for_log(r"engine ready \(pid \d+\): (.*)")))
        check.record("its start took", Figure(await server.wait_for_log(r"INFO took (.*)")))

        gpu = check.limits_of(await server.wait_for_log(r"engine ready \(pid \d+\): \d+ x ([^,]+)"))
        for workload in _TOY if check.toy else _FULL:
            await _bench(check, server, workload, model, gpu)
        errors = re.findall(r"^.*(?: ERROR |engine: E\d{4} |FAILED ITS CHECK).*", server.log, re.MULTILINE)
        check.record("errors in the log", Figure(errors[0][:300] if errors else "none", ok=not errors))
        await _kill_engine(check, server, prompt_length=128)


async def _measure_recovery(check: Check) -> None:
    gibibytes, prompt_length = (0.05, 128) if check.toy else (16, 8192)
    async with launched([*_server_arguments(check), f"--kv-offloading-size={gibibytes}"], echo=True) as server:
        await server.wait_for_host_cache()
        await _kill_engine(check, server, prompt_length)
        check.record("the next engine's start took", Figure(await server.wait_for_log(r"INFO took (.*)", 2)))
        loaded = await server.total("vllm:kv_offload_load_bytes_total")
        check.record("it loaded from the host cache", Figure(loaded / 1e9, "GB", ok=loaded > 0))


def _write_tokenizer(scratch: Path, vocabulary: int) -> Path:
    """Every token is a word, so that replies have text to detokenize and to send, as real ones do."""
    words = {f"Ġw{token}": token for token in range(vocabulary)}  # In byte-level BPE, Ġ is a space.
    model = {"type": "BPE", "vocab": words, "merges": []}
    decoder = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    folder = scratch / "tokenizer"
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model, "decoder": decoder}))
    return folder


def _cached_programs() -> int:
    return len(list(Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob("*.xla")))


async def _bench(
    check: Check, server: BenchmarkServer, workload: _Workload, model: ModelConfig, gpu: Gpu | None
) -> None:
    streams, requests, prompt, reply = workload
    name = f"{streams} at once, {prompt:,} in and {reply:,} out"
    flags = [f"--max-concurrency={streams}", f"--num-prompts={requests}", f"--input-len={prompt}"]
    flags += [f"--output-len={reply}", f"--base-url={server.url}", "--json"]
    with check.attempt(name):
        command = sys.executable, "-P", "-m", "jaxserve", "bench", *flags
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        output, _ = await process.communicate()
        if process.returncode:
            raise RuntimeError(f"jaxserve bench ended with status {process.returncode}: {output.decode()[-200:]}")
        summary = json.loads(output)
        rate = Figure(summary["output_throughput"], "tokens/s", ok=summary["total_output_tokens"] == requests * reply)
        if gpu:  # Of decoding alone, as if the prompts cost nothing.
            rate.limit = streams / least_seconds(model, gpu, streams=streams, context=prompt + reply / 2)
        check.record(f"{name}: output", rate)
        check.record(f"{name}: median time to first token", Figure(summary["ttft_ms"]["p50"], "ms"))
        if summary["tpot_ms"]:  # Not if each reply came in one chunk.
            check.record(f"{name}: median time a later token", Figure(summary["tpot_ms"]["p50"], "ms"))


async def _kill_engine(check: Check, server: BenchmarkServer, prompt_length: int) -> None:
    engines_so_far = server.log.count("engine ready")
    pid = await server.engine_pid(engines_so_far)
    all_begun = asyncio.Barrier(_OPEN_STREAMS)

    async def stream(first_token: int) -> tuple[int, list[float]]:
        """Returns its number of tokens, and the times of its chunks."""
        tokens = 0
        times: list[float] = []
        prompt = [(first_token + position) % 256 for position in range(prompt_length)]
        async for chunk in server.client.stream(prompt, max_tokens=_STREAM_TOKENS, temperature=0, ignore_eos=True):
            tokens += len(chunk.token_ids)
            times.append(time.perf_counter())
            if len(times) == 1 and await all_begun.wait() == 0:
                os.kill(pid, signal.SIGKILL)
        return tokens, times

    results = await asyncio.gather(*(stream(index) for index in range(_OPEN_STREAMS)))
    finished = sum(tokens == _STREAM_TOKENS for tokens, _ in results)
    recovered = server.log.count("engine ready") == engines_so_far + 1
    outcome = Figure(f"{finished} of {_OPEN_STREAMS}", ok=finished == _OPEN_STREAMS and recovered)
    check.record("streams that finished on the next engine after a kill", outcome)
    pause = max(later - earlier for _, times in results for earlier, later in itertools.pairwise(times))
    check.record("their longest pause", Figure(pause, "s"))
