"""Times the engine's own work for a step, on a stand-in device: schedule, pack, dispatch, unpack and report."""

import argparse
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import stand_in

from jaxserve.checkpoint.configs import read_model_config
from jaxserve.config import speculative
from jaxserve.config.settings import Config
from jaxserve.ipc.framing import frame
from jaxserve.ipc.messages import EngineRequest, SamplingOptions, Start
from jaxserve.supervisor.environment import engine_environment

STEPS = 256  # In a round, and the length of each reply in a case with turnover.


class Case(NamedTuple):
    streams: int
    context: int
    queue: int = 0
    turnover: bool = False  # Requests end and others begin, all the time.
    drafts: bool = False

    def __str__(self) -> str:
        more = {f"{self.queue} waiting": self.queue, "with turnover": self.turnover, "with prompt lookup": self.drafts}
        return ", ".join([f"{self.streams} streams of {self.context} tokens", *filter(more.get, more)])


CASES = [
    *(Case(streams, 1024) for streams in (16, 256, 512, 1024)),
    *(Case(256, context) for context in (16384, 129024)),
    Case(256, 1024, turnover=True),
    Case(256, 1024, turnover=True, queue=10_000),
    Case(16, 1024, drafts=True),
]


def prepare(case: Case, folder: Path, rounds: int):
    """Returns a function that runs one round, and gives the seconds of each step."""
    from jaxserve.engine.startup import start_engine

    length = case.context + (rounds + 2) * STEPS
    config = Config(
        model=str(folder),
        device="cpu",
        load_format="dummy",
        max_num_seqs=case.streams,
        max_num_batched_tokens=8192,
        max_model_len=length,
        num_gpu_blocks_override=(case.context + case.streams * (length - case.context + 1100)) // 16,
        speculative_config=speculative.SpeculativeConfig(5, 2, 4) if case.drafts else None,
    )
    engine, _ = start_engine(Start(config, read_model_config(folder, config), str(folder), {}), lambda _: None)
    rng, ids = random.Random(0), itertools.count()
    # Long contexts share all but their ends, or 256 of them would fit no pool.
    prefix = rng.choices(range(40000), k=case.context - 1024)

    def request(output: int) -> EngineRequest:
        return EngineRequest(
            next(ids), prefix + rng.choices(range(40000), k=1024), [], output, frozenset([2]), SamplingOptions()
        )

    for index in range(case.streams):
        engine.handle(request(1 + index % STEPS if case.turnover else length - case.context))
    for _ in range(case.queue):
        engine.handle(request(STEPS))
    while engine.step().stats.waiting > case.queue:
        pass

    def one_round() -> list[float]:
        seconds = []
        for _ in range(STEPS):
            load = engine.scheduler.stats
            arrivals = [request(STEPS) for _ in range(case.streams + case.queue - load.running - load.waiting)]
            began = time.perf_counter()
            for order in arrivals:
                engine.handle(order)
            frame(engine.step())
            seconds.append(time.perf_counter() - began)
        if engine.scheduler.stats.preemptions or engine.scheduler.stats.running < 0.9 * case.streams:
            raise SystemExit(f"{case}: not all of the streams were running")
        return seconds

    return one_round


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 7))
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.inside:  # Starts again, in the environment that an engine gets.
        os.execve(sys.executable, [sys.executable, *sys.argv, "--inside"], engine_environment(Config(device="cpu")))
    from jaxserve.engine.main import freeze_garbage

    stand_in.install()
    with tempfile.TemporaryDirectory() as scratch:
        folder = stand_in.write_model(Path(scratch))
        runs = {case: prepare(case, folder, args.rounds) for case in CASES}
    freeze_garbage()
    steps = {case: [] for case in CASES}
    for _, (case, run) in itertools.product(range(args.rounds), runs.items()):
        steps[case] += [1e3 * seconds for seconds in run()]
    print("| load | mean, ms | median | 99th percentile |\n| --- | --- | --- | --- |")
    for case, each in steps.items():
        figures = statistics.mean(each), statistics.median(each), statistics.quantiles(each, n=100)[-1]
        print(f"| {case} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")


if __name__ == "__main__":
    main()
