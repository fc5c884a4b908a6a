"""Times the engine's host work for a step, on a stand-in device: schedule, pack, dispatch, unpack and encode."""

import argparse
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import stand_in

from jaxserve.checkpoint.configs import read_model_config
from jaxserve.config.settings import Config
from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.ipc.framing import frame
from jaxserve.ipc.messages import EngineRequest, SamplingOptions, Start
from jaxserve.supervisor.environment import engine_environment

STEPS = 256  # The steps in a round, and the length of each reply in a case with turnover.
UNSHARED_TOKENS = 1024  # Long prompts share all but this many tokens, or 256 of them would fit no pool.

_PROMPT_LOOKUP = SpeculativeConfig(method="ngram", num_speculative_tokens=5, prompt_lookup_min=2, prompt_lookup_max=4)


class Case(NamedTuple):
    streams: int
    context: int
    waiting: int = 0
    turnover: bool = False  # Requests end and others begin, all the time.
    drafts: bool = False

    def __str__(self) -> str:
        parts = [f"{self.streams} streams of {self.context} tokens"]
        if self.waiting:
            parts.append(f"{self.waiting} waiting")
        if self.turnover:
            parts.append("with turnover")
        if self.drafts:
            parts.append("with prompt lookup")
        return ", ".join(parts)


CASES = [
    Case(16, 1024),
    Case(256, 1024),
    Case(512, 1024),
    Case(1024, 1024),
    Case(256, 16384),
    Case(256, 129024),
    Case(256, 1024, turnover=True),
    Case(256, 1024, turnover=True, waiting=10_000),
    Case(16, 1024, drafts=True),
]


def prepare(case: Case, folder: Path, rounds: int) -> Callable[[], list[float]]:
    """Starts an engine and fills it. Returns a function that runs one round, and gives the seconds of each step."""
    from jaxserve.engine.startup import start_engine

    max_output = (rounds + 2) * STEPS
    pool_tokens = case.context + case.streams * (max_output + 1100)
    config = Config(
        model=str(folder),
        device="cpu",
        load_format="dummy",
        max_num_seqs=case.streams,
        max_num_batched_tokens=8192,
        max_model_len=case.context + max_output,
        num_gpu_blocks_override=pool_tokens // 16,
        speculative_config=_PROMPT_LOOKUP if case.drafts else None,
    )
    start = Start(config, read_model_config(folder, config), str(folder), {})
    engine, _ = start_engine(start, lambda message: None)
    rng = random.Random(0)
    request_ids = itertools.count()
    prefix = rng.choices(range(40000), k=case.context - UNSHARED_TOKENS)

    def make_request(max_tokens: int) -> EngineRequest:
        prompt = prefix + rng.choices(range(40000), k=UNSHARED_TOKENS)
        return EngineRequest(next(request_ids), prompt, [], max_tokens, frozenset([2]), SamplingOptions())

    for index in range(case.streams):
        # With turnover the first replies all differ in length, so that one ends in every step.
        max_tokens = 1 + index % STEPS if case.turnover else max_output
        engine.handle(make_request(max_tokens))
    for _ in range(case.waiting):
        engine.handle(make_request(STEPS))
    while engine.step().stats.waiting > case.waiting:
        pass

    def run_round() -> list[float]:
        seconds = []
        for _ in range(STEPS):
            stats = engine.scheduler.stats
            num_ended = case.streams + case.waiting - stats.running - stats.waiting
            arrivals = [make_request(STEPS) for _ in range(num_ended)]
            began = time.perf_counter()
            for request in arrivals:
                engine.handle(request)
            frame(engine.step())
            seconds.append(time.perf_counter() - began)
        stats = engine.scheduler.stats
        if stats.preemptions or stats.running < 0.9 * case.streams:
            raise SystemExit(f"{case}: not all of the streams were running")
        return seconds

    return run_round


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 7))
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.inside:  # The script starts again, in the environment that an engine gets.
        environment = engine_environment(Config(device="cpu"))
        os.execve(sys.executable, [sys.executable, *sys.argv, "--inside"], environment)
    from jaxserve.engine.main import freeze_gc_heap

    stand_in.install()
    with tempfile.TemporaryDirectory() as scratch:
        folder = stand_in.write_model(Path(scratch))
        runs = {case: prepare(case, folder, args.rounds) for case in CASES}
    freeze_gc_heap()
    step_ms: dict[Case, list[float]] = {case: [] for case in CASES}
    for _ in range(args.rounds):
        for case, run_round in runs.items():
            step_ms[case] += [1e3 * seconds for seconds in run_round()]

    print("| load | mean, ms | median | 99th percentile |\n| --- | --- | --- | --- |")
    for case, times in step_ms.items():
        p99 = statistics.quantiles(times, n=100)[-1]
        print(f"| {case} | {statistics.mean(times):.2f} | {statistics.median(times):.2f} | {p99:.2f} |")


if __name__ == "__main__":
    main()
