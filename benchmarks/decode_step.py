"""Times the engine's decode step beside the model's matmuls alone, with a short and a long length limit.

The three take turns in one process, because a shared machine's speed drifts by more than the differences in question.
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

from jaxserve.config.settings import Config
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve.ipc.messages import EngineRequest, SamplingOptions, Start
from jaxserve.models.model_config import ModelConfig
from jaxserve.supervisor.environment import engine_environment, resolve_device

STEPS = 16  # In one round, centred on the context length asked for.


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(STEPS):
        work()
    return (time.perf_counter() - start) / STEPS


def whole_step(config: Config, args: argparse.Namespace) -> tuple[Callable[[], float], ModelConfig, str]:
    """A round is the engine's real loop: schedule, pack, forward, sample and unpack."""
    from jaxserve.engine.startup import start_engine

    model = open_model(config)
    engine, ready = start_engine(Start(config, model.model_config, str(model.folder), {}), lambda message: None)
    rng, ids = random.Random(0), itertools.count()
    lead = 8  # Steps in which the last prompts are computed while the first already decode.
    length = args.context - STEPS // 2 - lead // 2
    prompts = [rng.choices(range(model.model_config.spec.vocab_size), k=length) for _ in range(args.streams)]

    def one_round() -> float:
        requests = [
            EngineRequest(next(ids), prompt, [], STEPS + 4 * lead, frozenset(), SamplingOptions()) for prompt in prompts
        ]
        for request in requests:
            engine.scheduler.add(request)
        while len(engine.step().ids) < args.streams:
            pass
        for _ in range(lead // 2 - 1):
            engine.step()
        seconds = timed(engine.step)
        if engine.scheduler.stats.running != args.streams:
            raise SystemExit("some streams ended or were preempted while they were being timed")
        for request in requests:
            engine.scheduler.remove(request.id)
        while not engine.idle:
            engine.step()
        return seconds

    one_round()  # From now on the prompts come from the prefix cache, so all streams start in the same step.
    return one_round, model.model_config, ready.dtype


def matmuls_alone(model: ModelConfig, dtype: str, rows: int) -> Callable[[], float]:
    """Each matrix of the model once, fused as the engine fuses them, with nothing in between."""
    import jax
    import jax.numpy as jnp

    matrices = [weight.shape for weight in model.weights(model.single_stage(1)).values() if len(weight.shape) == 2]
    embedding, *shapes = matrices
    if model.spec.tie_word_embeddings:
        shapes.append(embedding)
    weights = [(jax.random.normal(jax.random.key(0), shape) * shape[1] ** -0.5).astype(dtype) for shape in shapes]

    @jax.jit
    def chain(x: jax.Array, weights: list[jax.Array]) -> jax.Array:
        for weight in weights:
            x = jnp.einsum("ri,oi->ro", x[:, : weight.shape[1]].astype(dtype), weight, preferred_element_type="float32")
        return x

    x = jnp.ones((rows, model.spec.hidden_size))
    chain(x, weights).block_until_ready()
    return lambda: timed(lambda: chain(x, weights).block_until_ready())


def spread(values: list[float]) -> dict[str, float]:
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    return {"median": round(middle, 2), "q1": round(low, 2), "q3": round(high, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--context", type=int, default=200)
    parser.add_argument("--limits", type=int, nargs=2, default=[512, 8192], help="two values of --max-model-len")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    configs = [resolve_device(Config(model=args.model, max_model_len=limit)) for limit in args.limits]
    if not args.inside:  # Starts again, in the environment that an engine gets.
        os._exit(subprocess.call([sys.executable, *sys.argv, "--inside"], env=engine_environment(configs[0])))

    (short, model, dtype), (long, _, _) = (whole_step(config, args) for config in configs)
    matmuls = matmuls_alone(model, dtype, args.streams)
    rounds = []
    for index in range(args.rounds):
        times = {work: work() for work in (short, matmuls, long)[:: 1 if index % 2 else -1]}
        rounds.append((times[matmuls], times[short], times[long]))
    report = {
        "dtype": dtype,
        "matmuls_ms": spread([1e3 * alone for alone, _, _ in rounds]),
        f"step_ms_at_{args.limits[0]}": spread([1e3 * short for _, short, _ in rounds]),
        f"step_ms_at_{args.limits[1]}": spread([1e3 * long for _, _, long in rounds]),
        "step_over_matmuls": spread([long / alone for alone, _, long in rounds]),
        "long_over_short": spread([long / short for _, short, long in rounds]),
    }
    print("{\n" + ",\n".join(f' "{name}": {json.dumps(value)}' for name, value in report.items()) + "\n}")


if __name__ == "__main__":
    main()
