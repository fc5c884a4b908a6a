"""Runs the engine's programs on made-up requests before it reports that it is ready.

XLA runs a program one kernel at a time on its first call, and captures its CUDA graph on the second. A branch that is
outside a graph loads its kernels only when it is first taken. Any of this can fail or run out of memory, and should do
so while no request depends on it. Every host of a group makes the same calls.
"""

import dataclasses
from typing import Any

from jaxserve.engine.runner.pipeline import Pipeline
from jaxserve.engine.scheduler.scheduler import Scheduler
from jaxserve.engine.scheduler.step import Step
from jaxserve.ipc.messages import EngineOutput, EngineRequest, LoraAdapter, SamplingOptions, UnloadLora
from jaxserve.planning.limits import Limits

RUNS_TO_CAPTURE = 2

_EMPTY_LORA = LoraAdapter("warm-up", {})
_EVERY_OPTION = SamplingOptions(temperature=1.0, top_k=2, top_p=0.5, min_p=0.01, repetition_penalty=1.1, logprobs=1)
# Between them, these requests take every branch of the sampler.
_REQUEST_KINDS: list[dict[str, Any]] = [
    {"sampling": SamplingOptions()},
    {"sampling": SamplingOptions(temperature=1.0)},
    {"sampling": SamplingOptions(), "grammar": "any"},
    {"sampling": _EVERY_OPTION, "prompt_logprobs": 1},
]


def warm_up(pipeline: Pipeline, limits: Limits, *, has_lora: bool) -> None:
    """The requests have a scheduler of their own, so they leave nothing in the prefix cache or the metrics."""
    token_buckets = limits.token_buckets
    smallest = token_buckets[0]
    if not limits.gpu:  # A CPU has no graphs to capture, and its large steps only take long.
        _run(pipeline, _make_step(limits, smallest, sampling=SamplingOptions()), smallest)
        return

    lora = _EMPTY_LORA.key if has_lora else ""
    pipeline.update_loras(_EMPTY_LORA)
    for _ in range(RUNS_TO_CAPTURE):
        for size in token_buckets:
            _run(pipeline, _make_step(limits, size, sampling=SamplingOptions(), lora_key=lora), size)
        for num_rows in limits.sample_buckets:
            for kind in _REQUEST_KINDS:
                step = _make_step(limits, smallest, **kind)
                step.sample_rows = step.sample_rows[:1] * num_rows
                _run(pipeline, step, smallest)
    pipeline.update_loras(UnloadLora(_EMPTY_LORA.key))


def _make_step(limits: Limits, num_tokens: int, **request_fields: Any) -> Step:
    """Returns a step with a prompt and, if there is room, a row of one token. Attention has a kernel for each."""
    budget = min(num_tokens, limits.max_num_batched_tokens)
    scheduler = Scheduler(
        dataclasses.replace(limits, max_num_batched_tokens=budget), prefix_caching=False, num_lora_slots=1
    )
    prompt_length = max(min(num_tokens, limits.max_model_len) - 1, 1)
    for request_id, length in enumerate((prompt_length, 1)):
        scheduler.add(EngineRequest(request_id, [0] * length, [], 1, frozenset(), group=0, **request_fields))
    step = scheduler.schedule(EngineOutput())
    assert step
    return step


def _run(pipeline: Pipeline, step: Step, size: int) -> None:
    pipeline.launch(step, size)
    wait_for_step = pipeline.finish()
    wait_for_step()
