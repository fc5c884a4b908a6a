"""Runs the engine's programs on made-up requests before it reports that it is ready.

XLA runs a program one kernel at a time on its first call, and captures its CUDA graph on the second. A branch that is
outside a graph loads its kernels only when it is first taken. Any of this can fail or run out of memory, and should do
so while no request depends on it. Every host of a group makes the same calls.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from jaxserve.engine.runner.pipeline import Pipeline
from jaxserve.engine.scheduler.scheduler import Scheduler
from jaxserve.engine.scheduler.step import DrafterRow, Step
from jaxserve.ipc.messages import EngineOutput, EngineRequest, LoraAdapter, SamplingOptions, UnloadLora
from jaxserve.planning.limits import Limits

RUNS_TO_CAPTURE = 2

_NUM_TOKEN_IDS = 100  # The made-up prompts use no higher ones.
_GREEDY = SamplingOptions()
_EMPTY_LORA = LoraAdapter("warm-up", {})
_EVERY_OPTION = SamplingOptions(temperature=1.0, top_k=2, top_p=0.5, min_p=0.01, repetition_penalty=1.1, logprobs=1)
# Between them, these requests take every branch of the sampler.
_REQUEST_KINDS: list[dict[str, Any]] = [
    {},
    {"sampling": SamplingOptions(temperature=1.0)},
    {"grammar": "any"},
    {"sampling": _EVERY_OPTION, "prompt_logprobs": 1},
]


def warm_up(pipeline: Pipeline, limits: Limits, *, has_lora: bool) -> None:
    """The requests have a scheduler of their own, so they leave nothing in the prefix cache or the metrics."""
    token_buckets = limits.token_buckets
    smallest = token_buckets[0]
    if not limits.gpu:  # A CPU has no graphs to capture, and its large steps only take long.
        run_step(pipeline, _prompt_and_decode(limits, smallest), smallest)
        return

    lora = _EMPTY_LORA.key if has_lora else ""
    pipeline.update_loras(_EMPTY_LORA)
    for _ in range(RUNS_TO_CAPTURE):
        for size in token_buckets:
            run_step(pipeline, _prompt_and_decode(limits, size, lora_key=lora), size)
        for size in limits.fill_buckets:
            run_step(pipeline, add_fill_row(make_step(limits, [1]), limits, size), smallest)
        for kind in [{}] if limits.pooling else _REQUEST_KINDS:
            for num_rows in limits.sample_buckets:
                step = _prompt_and_decode(limits, smallest, **kind)
                step.sample_rows = step.sample_rows[:1] * num_rows
                step.pool_rows = step.pool_rows[:1] * num_rows
                run_step(pipeline, step, smallest)
            for num_rows in limits.draft_buckets:
                run_step(pipeline, add_draft_rows(make_step(limits, [1], **kind), limits, num_rows), smallest)
    pipeline.update_loras(UnloadLora(_EMPTY_LORA.key))


def make_step(
    limits: Limits, prompt_lengths: Sequence[int], sampling: SamplingOptions = _GREEDY, **request_fields: Any
) -> Step:
    """Returns a step with as many of these prompts as the limits allow. Their tokens vary, as experts must see."""
    budget = min(sum(prompt_lengths), limits.max_num_batched_tokens)
    scheduler = Scheduler(
        dataclasses.replace(limits, max_num_batched_tokens=budget), prefix_caching=False, num_lora_slots=1
    )
    tokens = itertools.cycle(range(_NUM_TOKEN_IDS))
    for request_id, length in enumerate(prompt_lengths):
        prompt = list(itertools.islice(tokens, max(min(length, limits.max_model_len - 1), 1)))
        scheduler.add(EngineRequest(request_id, prompt, [], 1, frozenset(), sampling, group=0, **request_fields))
    step = scheduler.schedule(EngineOutput())
    assert step
    return step


def add_fill_row(step: Step, limits: Limits, num_tokens: int) -> Step:
    """Gives the drafter a prompt in the step's first slot. Past that slot's pages, its KV is dropped."""
    num_tokens = min(num_tokens, limits.fill_buckets[-1], max(limits.max_model_len - 1, 1))
    step.fill_rows = [DrafterRow(0, step.rows[0], [0] * num_tokens, end=num_tokens + 1)]
    return step


def add_draft_rows(step: Step, limits: Limits, num_rows: int) -> Step:
    """Has the drafter draft for the last slots, which begin with that of the step's own request."""
    for index in range(min(num_rows, limits.max_draft_rows)):
        slot = limits.max_num_seqs - 1 - index
        step.draft_rows.append(DrafterRow(0, slot, [0], end=2, num_drafts=limits.max_drafts))
    return step


def run_step(pipeline: Pipeline, step: Step, size: int | None = None) -> None:
    pipeline.launch(step, size)
    wait_for_step = pipeline.finish()
    wait_for_step()


def _prompt_and_decode(limits: Limits, num_tokens: int, **request_fields: Any) -> Step:
    """Returns a step with a prompt and, if there is room, a row of one token. Attention has a kernel for each."""
    return make_step(limits, [num_tokens - 1, 1], **request_fields)
