"""Checks what an embedded model adds: embeddings, and the updates, sleep and wake-ups of a training loop."""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from check_gpu.check import Check
from check_gpu.llama import CHECKPOINTS, model_folder
from check_gpu.report import Figure
from jaxserve import LLM
from jaxserve.checkpoint.configs import read_model_config
from jaxserve.checkpoint.open import open_tensors

_SMALL: dict[str, Any] = {"max_num_seqs": 8, "max_num_batched_tokens": 16}
_GREEDY: dict[str, Any] = {"max_tokens": 24, "temperature": 0, "ignore_eos": True}


def check_embeddings(check: Check) -> None:
    """`qwen3-tiny-embedding` has the weights of `qwen3-tiny`."""
    cases = _reference_cases("qwen3-tiny-embedding")
    with LLM(CHECKPOINTS / "qwen3-tiny", runner="pooling", device=check.device, dtype="float32", **_SMALL) as llm:
        vectors = llm.embed([case["token_ids"] for case in cases])
    error = np.abs(np.subtract(vectors, [case["embedding"] for case in cases])).max()
    check.record_error("largest error in an embedding", float(error), allowed=1e-4)


def check_training(check: Check) -> None:
    with check.attempt("a tiny model"):
        _check_tokens(check)
    folder = model_folder(check)
    shapes = read_model_config(folder).checkpoint_shapes()
    weights = {name: np.broadcast_to(np.array(0.01, "bfloat16"), shape) for name, shape in shapes.items()}
    settings = _SMALL if check.toy else {}
    with LLM(folder, load_format="dummy", device=check.device, max_model_len=2048, **settings) as llm:
        _record_seconds(check, "an update of every weight", partial(llm.update_weights, weights))
        _record_seconds(check, "sleep", llm.sleep)
        _record_seconds(check, "wake-up", llm.wake_up)


def _check_tokens(check: Check) -> None:
    """The model starts from made-up weights, so it has the reference's only from the update."""
    folder = CHECKPOINTS / "llama3-tiny"
    checkpoint = open_tensors(folder)
    case = _reference_cases("llama3-tiny")[0]
    with LLM(folder, load_format="dummy", device=check.device, dtype="float32", **_SMALL) as llm:

        def record_tokens(when: str) -> None:
            is_right = llm.generate(case["prompt_token_ids"], **_GREEDY).token_ids == case["token_ids"]
            check.record(f"tokens after {when}", Figure("the reference's" if is_right else "wrong", ok=is_right))

        llm.update_weights({name: checkpoint.read(name, ()) for name in checkpoint.headers})
        record_tokens("an update")
        llm.sleep()
        llm.wake_up()
        record_tokens("a wake-up")


def _reference_cases(name: str) -> list[dict[str, Any]]:
    return json.loads((CHECKPOINTS / name / "expected.json").read_text(encoding="utf-8"))["cases"]


def _record_seconds(check: Check, name: str, work: Callable[[], None]) -> None:
    start = time.perf_counter()
    work()
    check.record(name, Figure(time.perf_counter() - start, "s"))
