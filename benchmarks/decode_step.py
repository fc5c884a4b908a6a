"""Times the engine's decode step beside the model's matmuls alone, with a short and a long length limit.

The three alternate in one process, because a shared machine's speed drifts by more than the differences in question.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from launch import MODEL, alternating, ratios

from jaxserve.config.settings import Config
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve.ipc.messages import EngineRequest, SamplingOptions, Start
from jaxserve.models.model_config import ModelConfig
from jaxserve.supervisor.environment import engine_environment, resolve_device

STEPS = 16  # The timed steps in a round. They are centred on the context length of --context.
LEAD_STEPS = 8  # The steps in which the last prompts are computed while the first already decode.


class StepBenchmark(NamedTuple):
    run_round: Callable[[], float]  # It returns the mean milliseconds of a step.
    model: ModelConfig
    dtype: str


def mean_ms(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    for _ in range(STEPS):
        work()
    return 1e3 * (time.perf_counter() - began) / STEPS


def prepare_engine(config: Config, streams: int, context: int) -> StepBenchmark:
    """Starts an engine. A round times its real loop: schedule, pack, forward, sample and unpack."""
    from jaxserve.engine.startup import start_engine

    model = open_model(config)
    start = Start(config, model.model_config, str(model.folder), {})
    engine, ready = start_engine(start, lambda message: None)
    rng = random.Random(0)
    request_ids = itertools.count()
    vocab_size = model.model_config.spec.vocab_size
    prompt_length = context - STEPS // 2 - LEAD_STEPS // 2
    prompts = [rng.choices(range(vocab_size), k=prompt_length) for _ in range(streams)]
    max_tokens = STEPS + 4 * LEAD_STEPS

    def run_round() -> float:
        requests = [
            EngineRequest(next(request_ids), prompt, [], max_tokens, frozenset(), SamplingOptions())
            for prompt in prompts
        ]
        for request in requests:
            engine.scheduler.add(request)
        while len(engine.step().ids) < streams:
            pass
        for _ in range(LEAD_STEPS // 2 - 1):
            engine.step()
        step_ms = mean_ms(engine.step)
        if engine.scheduler.stats.running != streams:
            raise SystemExit("some streams ended or were preempted while they were being timed")
        for request in requests:
            engine.scheduler.remove(request.id)
        while not engine.idle:
            engine.step()
        return step_ms

    run_round()  # From now on the prompts come from the prefix cache, so all streams start in the same step.
    return StepBenchmark(run_round, model.model_config, ready.dtype)


def prepare_matmuls(model: ModelConfig, dtype: str, rows: int) -> Callable[[], float]:
    """Returns a round that times the model's matmuls, fused as the engine fuses them, with nothing in between."""
    import jax
    import jax.numpy as jnp

    model_weights = model.weights(model.single_stage(1)).values()
    embedding_shape, *shapes = [weight.shape for weight in model_weights if len(weight.shape) == 2]
    if model.spec.tie_word_embeddings:
        shapes.append(embedding_shape)
    weights = [(jax.random.normal(jax.random.key(0), shape) * shape[1] ** -0.5).astype(dtype) for shape in shapes]

    @jax.jit
    def chain(x: jax.Array, weights: list[jax.Array]) -> jax.Array:
        for weight in weights:
            inputs = x[:, : weight.shape[1]].astype(dtype)
            x = jnp.einsum("ri,oi->ro", inputs, weight, preferred_element_type="float32")
        return x

    x = jnp.ones((rows, model.spec.hidden_size))

    def run_chain() -> None:
        chain(x, weights).block_until_ready()

    run_chain()  # This compiles it.
    return lambda: mean_ms(run_chain)


def quartiles(values: list[float]) -> dict[str, float]:
    q1, median, q3 = statistics.quantiles(values, n=4, method="inclusive")
    return {"median": round(median, 2), "q1": round(q1, 2), "q3": round(q3, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--context", type=int, default=200)
    parser.add_argument("--limits", type=int, nargs=2, default=[512, 8192], help="two values of --max-model-len")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    configs = [resolve_device(Config(model=args.model, max_model_len=limit)) for limit in args.limits]
    if not args.inside:  # The script starts again, in the environment that an engine gets.
        status = subprocess.call([sys.executable, *sys.argv, "--inside"], env=engine_environment(configs[0]))
        os._exit(status)

    short, long = [prepare_engine(config, args.streams, args.context) for config in configs]
    runs = {
        "short": short.run_round,
        "matmuls": prepare_matmuls(short.model, short.dtype, args.streams),
        "long": long.run_round,
    }
    times_ms: dict[str, list[float]] = {name: [] for name in runs}
    for round_index in range(args.rounds):
        for name in alternating(runs, round_index):
            times_ms[name].append(runs[name]())

    short_limit, long_limit = args.limits
    results = {
        "dtype": short.dtype,
        "matmuls_ms": quartiles(times_ms["matmuls"]),
        f"step_ms_at_{short_limit}": quartiles(times_ms["short"]),
        f"step_ms_at_{long_limit}": quartiles(times_ms["long"]),
        "step_over_matmuls": quartiles(ratios(times_ms["long"], times_ms["matmuls"])),
        "long_over_short": quartiles(ratios(times_ms["long"], times_ms["short"])),
    }
    lines = [f' "{name}": {json.dumps(value)}' for name, value in results.items()]
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main()
