"""Times one gated delta-net layer on this CPU, without its projections: prompts of growing length, and decode steps.

A prompt arrives in chunks, as the scheduler sends it. The cases alternate, because a shared machine's speed drifts.
"""

import argparse
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from launch import alternating, print_header, print_row, spread

from jaxserve_kernels.delta_net.check import Row, make_segments, random_inputs, run_layer
from jaxserve_kernels.delta_net.interface import DeltaNetBackend, StatePool
from jaxserve_kernels.delta_net.shapes import DeltaNetShape
from jaxserve_kernels.delta_net.xla import XlaDeltaNet
from jaxserve_kernels.native import library
from jaxserve_kernels.native.calls import NativeDeltaNet

SHAPE = DeltaNetShape(key_heads=16, group=1, key_dim=128, value_dim=128, conv_size=4)  # That of Qwen3.5-0.8B.
PROMPT_LENGTHS = (1000, 2000, 5000, 10_000)
STREAMS = 16
DECODE_STEPS = 50


def prepare(backend: DeltaNetBackend, num_rows: int, tokens_per_row: int, num_steps: int) -> Callable[[], float]:
    """Returns a function that runs the steps, and gives the microseconds for each token."""
    rows = [Row(state, [(tokens_per_row, state)]) for state in range(1, num_rows + 1)]
    segments = jax.device_put(make_segments(rows, num_rows, num_rows))
    inputs = jax.device_put(random_inputs(SHAPE, "bfloat16", num_rows * tokens_per_row, seed=0))
    pool = StatePool(jnp.zeros((num_rows + 1, *SHAPE.matrix_shape)), jnp.zeros((num_rows + 1, SHAPE.tail_size)))

    def run() -> float:
        nonlocal pool
        began = time.perf_counter()
        for _ in range(num_steps):
            _, pool = run_layer(backend, SHAPE, inputs, pool, segments)
        jax.block_until_ready(pool)
        return 1e6 * (time.perf_counter() - began) / (num_steps * num_rows * tokens_per_row)

    run()  # This compiles it.
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--chunk", type=int, default=500, help="the tokens of a step; each length must be a multiple")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    if reason := library.unsupported_reason():
        raise SystemExit(f"there are no native kernels: {reason}")

    cases = {}
    for length in PROMPT_LENGTHS:
        cases[f"{length:,} tokens, in one step"] = (1, length, 1)
        cases[f"{length:,} tokens, in steps of {args.chunk}"] = (1, args.chunk, length // args.chunk)
    cases[f"{STREAMS} streams decoding"] = (STREAMS, 1, DECODE_STEPS)
    backends: dict[str, DeltaNetBackend] = {"native": NativeDeltaNet(), "xla": XlaDeltaNet()}
    runs = {(case, name): prepare(backends[name], *sizes) for case, sizes in cases.items() for name in backends}
    micros: dict[tuple[str, str], list[float]] = {key: [] for key in runs}
    for round_index in range(args.rounds):
        for key in alternating(runs, round_index):
            micros[key].append(runs[key]())

    print_header("work", *(f"`{name}`, µs a token" for name in backends))
    for case in cases:
        print_row(case, *(spread(micros[case, name], 1) for name in backends))


if __name__ == "__main__":
    main()
