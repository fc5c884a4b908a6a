"""Times made-up steps at start-up, so that the scheduler knows what a draft token costs on this hardware.

Every host of a group makes the same calls.
"""

import time

from jaxserve.engine.runner.pipeline import Pipeline
from jaxserve.engine.scheduler.draft_policy import CostCurve, StepCosts
from jaxserve.engine.scheduler.step import Step
from jaxserve.engine.warm_up import add_draft_rows, add_fill_row, make_step, run_step
from jaxserve.planning.limits import Limits
from jaxserve_sharding.padding import ceil_div

_RUNS = 3  # The fastest counts.
_CPU_SIZES = (1, 4, 8, 16)  # Beyond these, a CPU's time grows in proportion, and would take long to measure.
_FILL_TOKENS = {True: 2048, False: 32}  # On a GPU, and on a CPU: enough for arithmetic to take most of the time.


def measure_step_costs(pipeline: Pipeline, limits: Limits) -> StepCosts:
    def seconds(step: Step) -> float:
        times = []
        for _ in range(_RUNS):
            began = time.perf_counter()
            run_step(pipeline, step)
            times.append(time.perf_counter() - began)
        return min(times)

    target = {}
    for num_tokens in _sizes(limits, limits.sample_buckets):
        num_rows = ceil_div(num_tokens, 1 + limits.max_drafts)
        step = make_step(limits, [num_tokens // num_rows] * num_rows)
        step.sample_rows = (step.sample_rows * num_tokens)[: len(step.tokens)]
        target[len(step.tokens)] = seconds(step)

    # The drafter's programs are timed after a step of one token, which has nothing to do with their rows.
    alone = target.get(1) or seconds(make_step(limits, [1]))
    draft = {}
    for num_rows in _sizes(limits, limits.draft_buckets):
        step = add_draft_rows(make_step(limits, [1]), limits, num_rows)
        draft[num_rows] = max(seconds(step) - alone, 0) / step.draft_rows[0].num_drafts
    step = add_fill_row(make_step(limits, [1]), limits, _FILL_TOKENS[limits.gpu])
    add_draft_rows(step, limits, 1)  # A step's output waits for its drafts, and so for the fill before them.
    drafting = draft[min(draft)] * step.draft_rows[0].num_drafts
    fill = max(seconds(step) - alone - drafting, 0) / len(step.fill_rows[0].tokens)
    return StepCosts(_curve(target), _curve(draft), fill)


def _sizes(limits: Limits, buckets: list[int]) -> list[int]:
    return buckets if limits.gpu else [size for size in _CPU_SIZES if size <= buckets[-1]]


def _curve(seconds: dict[int, float]) -> CostCurve:
    sizes = sorted(seconds)
    return CostCurve(sizes, [seconds[size] for size in sizes])
