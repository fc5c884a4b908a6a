"""Times made-up steps at start-up, so that the scheduler knows what a draft token costs on this hardware.

Every host of a group makes the same calls.
"""

import math
import time

from jaxserve.engine.runner.pipeline import Pipeline
from jaxserve.engine.scheduler.step import Step
from jaxserve.engine.warm_up import add_draft_rows, make_step, run_step
from jaxserve.ipc.messages import StepCosts
from jaxserve.planning.limits import Limits
from jaxserve_sharding.padding import ceil_div

_ROUNDS = 3
# A GPU's time depends on the bucket, and all are measured. A CPU's grows evenly, and each of its steps takes long.
_CPU_TOKENS = (1, 8, 32)
_CPU_DRAFT_ROWS = (1, 16)


def measure_step_costs(pipeline: Pipeline, limits: Limits) -> StepCosts:
    token_counts = limits.sample_buckets
    row_counts = limits.draft_buckets
    if not limits.gpu:
        token_counts = sorted({min(count, token_counts[-1]) for count in _CPU_TOKENS})
        row_counts = sorted({min(count, row_counts[-1]) for count in _CPU_DRAFT_ROWS})

    target_steps = [_step_with_drafts(limits, count) for count in token_counts]
    # The drafter is timed after the smallest step, whose own time is then taken off.
    draft_steps = [add_draft_rows(make_step(limits, [1]), limits, count) for count in row_counts]
    seconds = _least_seconds(pipeline, [*target_steps, *draft_steps])
    target = {len(step.tokens): each for step, each in zip(target_steps, seconds, strict=False)}
    draft = {}
    for step, each in zip(draft_steps, seconds[len(target_steps) :], strict=True):
        draft[len(step.draft_rows)] = max(each - seconds[0], 0) / limits.max_drafts
    return StepCosts(target, draft)


def _step_with_drafts(limits: Limits, num_tokens: int) -> Step:
    """Returns a step whose rows are as long as those with drafts, and which samples after every token."""
    num_rows = ceil_div(num_tokens, 1 + limits.max_drafts)
    step = make_step(limits, [(num_tokens + row) // num_rows for row in range(num_rows)])
    step.sample_rows = (step.sample_rows * num_tokens)[: len(step.tokens)]
    return step


def _least_seconds(pipeline: Pipeline, steps: list[Step]) -> list[float]:
    """The steps take turns, so that a slow moment of the machine spoils no one of them in every round."""
    seconds = [math.inf] * len(steps)
    for _ in range(_ROUNDS):
        for index, step in enumerate(steps):
            began = time.perf_counter()
            run_step(pipeline, step)
            seconds[index] = min(seconds[index], time.perf_counter() - began)
    return seconds
