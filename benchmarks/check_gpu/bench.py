"""Runs and times requests on an engine for Llama-3.1-8B with made-up weights, inside a stage's own process."""

import itertools
import time
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from check_gpu.check import Check
from check_gpu.device import always_drafting, open_engine
from check_gpu.llama import head_folder, least_seconds, model_folder
from check_gpu.report import Figure
from jaxserve.checkpoint.configs import read_model_config
from jaxserve.config.settings import Config
from jaxserve.ipc.messages import NOT_A_NUMBER, Abort, EngineRequest, SamplingOptions
from jaxserve.planning.limits import Limits

SAMPLINGS = {
    "greedy": SamplingOptions(),
    "top-p": SamplingOptions(temperature=0.6, top_p=0.9),  # Llama 3.1's own defaults.
}
SPARE_TOKENS = 192  # For each stream: more than it makes while the others' prompts run and the steps are timed.


class Sizes(NamedTuple):
    streams: tuple[int, ...]
    context: int
    prompt: int
    steps: int


FULL = Sizes(streams=(1, 32, 256), context=1024, prompt=8192, steps=50)
TOY = Sizes(streams=(1, 2), context=8, prompt=128, steps=4)


def decode_name(count: int, sizes: Sizes) -> str:
    return f"{count} stream{'s' * (count > 1)} at {sizes.context:,} tokens"


class Bench:
    def __init__(self, check: Check, sizes: Sizes, num_drafts: int = 0, **settings: Any) -> None:
        self._check = check
        self._num_drafts = num_drafts
        self._sizes = sizes
        folder = model_folder(check)
        config = Config(
            device=check.device,
            load_format="dummy",
            max_model_len=2 * sizes.prompt,
            max_num_seqs=max(*sizes.streams, 8),
            max_num_batched_tokens=sizes.prompt,
            speculative_config=always_drafting(head_folder(check), num_drafts) if num_drafts else None,
            **settings,
        )
        # Only the buckets that will be timed are compiled.
        buckets = sorted({max(min(count * (1 + num_drafts), max(sizes.streams)), 8) for count in sizes.streams})
        began = time.perf_counter()
        with mock.patch.object(Limits, "_buckets", lambda _, most: [*(size for size in buckets if size < most), most]):
            self.engine, self.ready = open_engine(folder, config)
        about = f"the engine's start, with {self.ready.attention_backend} attention in {self.ready.dtype}"
        check.record(about, Figure(time.perf_counter() - began, "s"))
        self._model = read_model_config(folder)
        self._gpu = check.limits_of(self.ready.device)
        self._request_ids = itertools.count()
        self._lengths: dict[int, int] = {}  # Of the open requests.

    def time_decode(self, count: int, kind: str) -> None:
        self.start_streams(count, SAMPLINGS[kind])
        context = np.mean(list(self._lengths.values())) + self._sizes.steps / 2
        began = time.perf_counter()
        made = sum(self.step() for _ in range(self._sizes.steps))
        seconds = (time.perf_counter() - began) / self._sizes.steps
        self.end_streams()
        if made < count * self._sizes.steps:
            raise RuntimeError(f"{count} streams made {made} tokens in {self._sizes.steps} steps")
        self._record(f"{decode_name(count, self._sizes)}, {kind}", seconds, count, float(context), 1)

    def time_prompt(self) -> None:
        times = []
        for _ in range(3):
            began = time.perf_counter()
            self.run_prompt()
            times.append(time.perf_counter() - began)
        length = self._sizes.prompt
        self._record(f"a prompt of {length:,}", float(np.median(times)), 1, length, length)

    def start_streams(self, count: int, sampling: SamplingOptions) -> None:
        """Returns once all of them decode. Each stream's prompt is the same every time, so it is soon cached."""
        for stream in range(count):
            self._add(stream, self._sizes.context, SPARE_TOKENS, sampling)
        while min(self._lengths.values()) < self._sizes.context + 3:
            self.step()

    def end_streams(self) -> None:
        for request_id in self._lengths:
            self.engine.handle(Abort(request_id))
        while not self.engine.idle:
            self.step()
        self._lengths.clear()

    def run_prompt(self) -> None:
        self._add(2**20 + next(self._request_ids), self._sizes.prompt, 1, SamplingOptions())
        while not self.engine.idle:
            self.step()
        self._lengths.clear()

    def step(self) -> int:
        """Returns the number of tokens made."""
        output = self.engine.step()
        if NOT_A_NUMBER in output.tokens:
            raise RuntimeError("the logits were not finite")
        for request_id in output.ids:
            self._lengths[request_id] += 1
        return len(output.ids)

    def _add(self, seed: int, length: int, max_tokens: int, sampling: SamplingOptions) -> None:
        request_id = next(self._request_ids)
        prompt = np.random.default_rng(seed).integers(self._model.spec.vocab_size, size=length).tolist()
        self.engine.handle(EngineRequest(request_id, prompt, [], max_tokens, frozenset(), sampling))
        self._lengths[request_id] = length

    def _record(self, name: str, seconds: float, streams: int, context: float, new_tokens: int) -> None:
        step = Figure(seconds * 1e3, "ms")
        rate = Figure(streams * new_tokens / seconds, "tokens/s")
        if self._gpu:
            least = least_seconds(self._model, self._gpu, streams=streams, context=context, new_tokens=new_tokens)
            step.limit = least * 1e3
            rate.limit = streams * new_tokens / least
        self._check.record(f"{name}: a step", step)
        if not self._num_drafts:  # With drafts, the rate depends on how many a trained head gets accepted.
            self._check.record(f"{name}: rate", rate)
