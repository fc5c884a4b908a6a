"""Times what a training loop asks of an embedded model: an update of every weight, a sleep and a wake-up."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import ml_dtypes  # noqa: F401  Importing it lets safetensors read bfloat16.
import numpy as np
from huggingface_hub import hf_hub_download
from launch import MODEL, print_header, print_row, spread
from safetensors.numpy import load_file

from jaxserve import LLM

SETTLE_SECONDS = 4  # For the standby engine to start.


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="its weights must be in one file")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    stored = load_file(hf_hub_download(arguments.model, "model.safetensors"))
    updates: dict[str, dict[str, Any]] = {
        "NumPy, as stored": stored,
        "NumPy, float32": {name: array.astype(np.float32) for name, array in stored.items()},
        "JAX, float32": {name: jnp.asarray(array, jnp.float32) for name, array in stored.items()},
    }
    times: dict[str, list[float]] = {}

    def record(name: str, work: Callable[[], object]) -> None:
        times.setdefault(name, []).append(seconds_of(work))

    with LLM(arguments.model) as llm:
        ask = partial(llm.generate, "The sea is", max_tokens=8, temperature=0)
        tokens = ask().token_ids
        num_bytes = sum(array.nbytes for array in stored.values())
        kept = []  # Memory that has been freed would not be new.
        for _ in range(2):
            time.sleep(SETTLE_SECONDS)
            record("the first two updates, into new memory", partial(llm.update_weights, stored))
            time.sleep(SETTLE_SECONDS)
            record("only filling as much new memory", lambda: kept.append(np.ones(num_bytes, np.uint8)))
        for _ in range(arguments.rounds):
            time.sleep(SETTLE_SECONDS)
            for kind, weights in updates.items():
                record(f"`update_weights` from {kind}", partial(llm.update_weights, weights))
                assert ask().token_ids == tokens
            record("`sleep`", llm.sleep)
            record("`wake_up`", llm.wake_up)
            assert ask().token_ids == tokens

    print_header("call", "seconds")
    for name, seconds in times.items():
        print_row(name, spread(seconds, 2))


if __name__ == "__main__":
    main()
