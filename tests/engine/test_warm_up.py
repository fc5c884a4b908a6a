"""The warm-up of a GPU engine, run by real programs on CPU devices."""

import collections
import dataclasses

import pytest

from jaxserve.engine.runner.model_runner import ModelRunner
from jaxserve.engine.startup import ExecutableLoader
from jaxserve.ipc.messages import SamplingOptions
from jaxserve.planning import advice
from tests.support import engines
from tests.support.checkpoints import CHECKPOINTS, expected


@pytest.fixture
def calls(monkeypatch):
    """Gives the engine a GPU's limits, and notes each call of a program with the steps that it was made for."""
    made, steps = collections.defaultdict(list), []

    def plan_limits(*arguments, real=advice.plan_limits, **options):
        limits, budgets = real(*arguments, **options)
        return dataclasses.replace(limits, gpu=True), budgets

    def counted(name, program):
        return lambda *arguments: made[name].append(steps[-1] if steps else None) or program(*arguments)

    def finish(self, progress, real=ExecutableLoader.finish):
        executables = real(self, progress)
        is_last = self._programs.stage.last
        kinds = "forward", "sample", "pool", "fill", "draft", "single", "copies"
        for kind, table in zip(kinds, executables, strict=True):
            for key, program in table.items():
                made[is_last, kind, key] = []
                table[key] = counted((is_last, kind, key), program)
        return executables

    def forward(self, step, *arguments, real=ModelRunner.forward):
        steps.append(step)
        return real(self, step, *arguments)

    monkeypatch.setattr(advice, "plan_limits", plan_limits)
    monkeypatch.setattr(ExecutableLoader, "finish", finish)
    monkeypatch.setattr(ModelRunner, "forward", forward)
    return made


@pytest.mark.slow
def test_every_program_runs_twice_on_real_rows_before_ready_and_leaves_no_trace(calls):
    settings = {"max_num_batched_tokens": 16, "max_num_seqs": 16, "pipeline_parallel_size": 2, "enable_lora": True}
    engine = engines.start(CHECKPOINTS / "qwen2-tiny", **settings)
    assert {key for _, kind, key in calls if kind == "single"} == {
        "add_requests",
        "load_lora",
        "set_penalties",
        "prompt_logprobs",
    }
    assert all(len(steps) >= 2 for steps in calls.values())
    for size in (8, 16):
        full = [step for step in calls[True, "forward", size] if step.rows[1::3] == [size - 1, 1]]
        assert len(full) >= 2, "a prompt and a decode row fill the bucket"
        sampled = [step.new_requests[0].request.sampling for step in calls[True, "sample", size]]
        assert sum(each.top_p < 1 and each.logprobs is not None for each in sampled) == 2
        assert sampled.count(SamplingOptions()) >= 2

    cases = expected("qwen2-tiny")["cases"]
    outputs, cached = engines.run(engine, [*map(engines.make_request, cases)])
    assert outputs == [case["token_ids"] for case in cases] and not any(cached)


@pytest.mark.slow
def test_the_smallest_limits_have_room_for_the_warm_up(calls):
    settings = {"max_num_batched_tokens": 1, "max_num_seqs": 1, "max_model_len": 2, "num_gpu_blocks_override": 1}
    engines.start(CHECKPOINTS / "qwen2-tiny", **settings)
    assert len(calls[True, "forward", 2]) >= 2 <= len(calls[True, "sample", 2])


@pytest.mark.slow
def test_a_drafters_programs_run_twice_too_and_leave_no_trace(calls):
    settings = dataclasses.replace(engines.drafter(CHECKPOINTS / "eagle3-tiny", 3), drafts_by_batch_size=())
    engine = engines.start(CHECKPOINTS / "llama3-tiny", speculative_config=settings, max_num_batched_tokens=8)
    assert len(calls[True, "fill", 8]) >= 2 and len(calls[True, "draft", 4]) >= 2
    assert engines.largest_logprob_error(engine, expected("llama3-tiny")["cases"]) < 1e-3


@pytest.mark.slow
def test_an_embedding_models_programs_run_twice_too(calls):
    engines.start(CHECKPOINTS / "qwen3-tiny", runner="pooling", max_num_batched_tokens=16, max_num_seqs=16)
    assert {kind for _, kind, _ in calls} == {"forward", "pool", "single"}
    assert min(map(len, calls.values())) >= 2
