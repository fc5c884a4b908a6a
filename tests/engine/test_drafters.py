"""Draft models and EAGLE-3 heads. Wrong drafts are only rejected, so these tests look at the drafts themselves too."""

import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.checkpoint.lora.peft import read_adapter
from jaxserve.config.settings import Config
from jaxserve.engine.runner import program_cache
from jaxserve.engine.runner.programs.draft import DraftPrograms
from jaxserve.engine.scheduler.draft_policy import DraftPolicy
from jaxserve.ipc.messages import EngineRequest, SamplingOptions, ThinkingBudget
from tests.support import drafts, engines
from tests.support.checkpoints import CHECKPOINTS, copy, edit_tensors, expected
from tests.support.grammars import opened
from tests.support.speculation import PATTERN, SAMPLINGS, replies

slow = pytest.mark.slow
release = pytest.mark.release
SMALL_POOL = {"max_num_batched_tokens": 16, "block_size": 4, "num_gpu_blocks_override": 56}


def replace_picks(monkeypatch, change):
    """Has the drafter draft `change(its own picks, its logits, their positions)`."""
    real = DraftPrograms._pick_tokens

    def pick_tokens(self, logits, parameters, options, positions):
        return change(real(self, logits, parameters, options, positions), logits, positions)

    monkeypatch.setattr(program_cache, "_find_folder", lambda: None)  # Its key knows nothing of the change.
    monkeypatch.setattr(DraftPrograms, "_pick_tokens", pick_tokens)


def watch_logits(monkeypatch, change=lambda tokens, positions: tokens):
    """Returns a list that gets the position and the logits of each draft in a step's first row."""
    seen = []

    def watch(tokens, logits, positions):
        jax.debug.callback(lambda position, row: seen.append((int(position), np.array(row))), positions[0], logits[0])
        return change(tokens, positions)

    replace_picks(monkeypatch, watch)
    return seen


def greedy(prompt, max_tokens, request_id=0):
    return EngineRequest(request_id, prompt, [], max_tokens, frozenset(), SamplingOptions())


@pytest.mark.parametrize(
    ("head", "layout"),
    [
        ("eagle3-tiny", {}),
        pytest.param("eagle3-qwen3-tiny", {"tensor_parallel_size": 2, "max_num_batched_tokens": 8}, marks=slow),
        pytest.param("with no embedding", {"pipeline_parallel_size": 2}, marks=slow),
        pytest.param("eagle3-original-tiny", {"attention_backend": "xla"}, marks=slow),
        pytest.param("eagle3-tiny", {"pipeline_parallel_size": 4}, marks=release),
        pytest.param("eagle3-qwen3-tiny", {"pipeline_parallel_size": 2, "tensor_parallel_size": 2}, marks=release),
        pytest.param("with no embedding", {"tensor_parallel_size": 3}, marks=release),
    ],
)
def test_a_head_gives_the_logits_of_the_speculators_package_in_each_draft_step(head, layout, monkeypatch, tmp_path):
    folder = CHECKPOINTS / head if head in drafts.HEADS else drafts.original_layout(tmp_path)
    case = expected(head if head in drafts.HEADS else "eagle3-tiny")
    seen = watch_logits(monkeypatch)
    engine = engines.start(CHECKPOINTS / case["target"], speculative_config=engines.drafter(folder, 4), **layout)
    engine.handle(greedy(case["prompt_token_ids"], 9))
    request = engine.scheduler._requests[0]
    while not request.drafts:
        engine.step()
    jax.effects_barrier()
    assert request.tokens[-1] == case["next_token_id"] and request.drafts == case["draft_token_ids"]
    logits = np.array([row for _, row in seen[:4]])[:, : len(case["draft_logits"][0])]
    assert np.abs(logits - case["draft_logits"]).max() < 1e-3


@slow
def test_after_accepted_and_rejected_drafts_and_a_pause_a_head_drafts_as_it_would_after_such_a_prompt(monkeypatch):
    case = expected("llama3-tiny")["cases"][0]
    whole = case["prompt_token_ids"] + case["token_ids"]
    spoilt = jnp.array([token ^ (position % 5 == 0) for position, token in enumerate(whole)])
    seen = watch_logits(monkeypatch, lambda _, positions: spoilt[positions])
    settings = engines.drafter(CHECKPOINTS / "eagle3-tiny", 3, by_batch_size=((1, 1, 3), (2, 2, 0)))
    engine = engines.start(CHECKPOINTS / "llama3-tiny", speculative_config=settings, enable_prefix_caching=False)

    engine.handle(greedy(case["prompt_token_ids"], len(case["token_ids"])))
    engine.step()
    short = greedy([5, 6], 3, request_id=1)  # Nothing is drafted while it runs.
    _, _, counts = replies(engine, [short])
    assert {0, 3} <= {num_accepted for _, num_accepted in counts}
    first_drafts = [seen[0]] + [later for earlier, later in itertools.pairwise(seen) if later[0] != earlier[0] + 1]
    assert len(first_drafts) >= 4
    for position, logits in first_drafts:
        seen.clear()
        replies(engine, [greedy(whole[: position - 1], 5)])
        assert seen[0][0] == position and seen[0][1] == pytest.approx(logits, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama3-tiny", {}),
        pytest.param("gemma4-tiny", {"tensor_parallel_size": 2}, marks=slow),
        pytest.param("qwen3.5-moe-tiny", {}, marks=slow),
        pytest.param("mistral-tiny", {"pipeline_parallel_size": 2, "attention_backend": "xla"}, marks=slow),
        pytest.param("qwen3.5-tiny", {"pipeline_parallel_size": 2, "attention_backend": "xla"}, marks=release),
        pytest.param("gpt-oss-tiny", {"tensor_parallel_size": 3}, marks=release),
        pytest.param("gemma4-e-tiny", {}, marks=release),
        pytest.param("llama3-tiny-w4a16", {}, marks=release),
    ],
)
def test_a_model_that_drafts_for_itself_is_wrong_only_where_its_drafts_are_spoilt(name, layout, monkeypatch):
    """With three requests it stops drafting, so it has to catch up. The pool is small enough for preemption."""
    replace_picks(monkeypatch, lambda tokens, _, positions: tokens ^ (positions % 5 == 0))
    settings = engines.drafter(CHECKPOINTS / name, 3, by_batch_size=((1, 2, 3), (3, 3, 0), (4, 8, 1)))
    engine = engines.start(CHECKPOINTS / name, speculative_config=settings, **SMALL_POOL, **layout)
    cases = expected(name)["cases"]
    checked = []
    real_update = engine.scheduler.update_from_output

    def update_from_output(step, step_output, output):
        requests = engine.scheduler._requests
        starts = {each: len(requests[each].tokens) for each in step.num_drafts if each in requests}
        real_update(step, step_output, output)
        for start, (num_drafted, num_accepted) in zip(starts.values(), output.drafts, strict=True):
            assert num_accepted == min(num_drafted, -start % 5)
            checked.append(num_accepted)

    monkeypatch.setattr(engine.scheduler, "update_from_output", update_from_output)
    for some in (cases[:1], cases * 3, cases[1:2]):
        assert engines.largest_logprob_error(engine, some) < 1e-3
    assert {0, 1, 3} <= set(checked) and engine.scheduler.stats.preemptions  # None, some and all were accepted.

    checked.clear()  # It draws with the target's noise, so it is as right when they sample. Its top-p is only rough.
    replies(engine, [engines.make_request(cases[0], SamplingOptions(temperature=1.0, seed=5))])
    assert 3 in checked


@slow
@pytest.mark.parametrize(
    ("target", "draft", "layout"),
    [
        ("llama3-tiny", "llama3-tiny-w8a16", {"tensor_parallel_size": 2}),
        pytest.param("llama3-tiny", "eagle3-tiny", {}, marks=release),
        pytest.param("llama3-tiny", "llama3-tiny-w4a16", {"pipeline_parallel_size": 2}, marks=release),
    ],
)
def test_drafts_change_no_token_with_penalties_a_grammar_or_a_thinking_budget(target, draft, layout, monkeypatch):
    settings = engines.drafter(CHECKPOINTS / draft, 3)
    engine = engines.start(CHECKPOINTS / target, speculative_config=settings, **SMALL_POOL, **layout)
    engine.handle(vocabulary := opened(target).vocabulary)
    cases = expected(target)["cases"]
    kinds = [{"sampling": sampling} for sampling in SAMPLINGS]
    kinds.append({"sampling": SAMPLINGS[0], "grammar": f"start: /({PATTERN}){{99}}/"})
    kinds.append({"sampling": SAMPLINGS[0], "thinking_budget": ThinkingBudget(9, "", "</think>", [7, 8])})
    for kind in kinds:
        requests = [
            EngineRequest(at, case["prompt_token_ids"], [], 24, frozenset(), **kind) for at, case in enumerate(cases)
        ]
        tokens, logprobs, counts = replies(engine, requests)
        with monkeypatch.context() as patch:
            patch.setattr(DraftPolicy, "_most_drafts", lambda *_: 0)
            wanted, wanted_logprobs, none = replies(engine, requests)
        assert tokens == wanted and logprobs == pytest.approx(wanted_logprobs, abs=1e-3)
        assert counts and not none
        assert draft == "eagle3-tiny" or any(num_accepted for _, num_accepted in counts)
        for reply in tokens if "grammar" in kind else ():
            assert re.fullmatch(f"({PATTERN})+[^;]*", b"".join(vocabulary.pieces[token] for token in reply).decode())


@slow
@pytest.mark.parametrize(
    ("target", "draft"), [("mistral-tiny", "qwen2-tiny"), pytest.param("qwen2-tiny", "mistral-tiny", marks=release)]
)
def test_a_draft_model_may_have_a_smaller_or_a_larger_vocabulary(target, draft):
    engine = engines.start(CHECKPOINTS / target, speculative_config=engines.drafter(CHECKPOINTS / draft, 3))
    cases = expected(target)["cases"]
    vocab_size = engines.opened(CHECKPOINTS / target, Config())[1].spec.vocab_size
    engine.handle(EngineRequest(0, [vocab_size - 1] * 3, [], 200, frozenset(), SamplingOptions(50.0)))
    request = engine.scheduler._requests[0]
    drafted = set()
    while not engine.idle:
        engine.step()
        drafted.update(request.drafts)
    assert 600 < max(drafted) < min(vocab_size, 640)
    assert engines.largest_logprob_error(engine, cases) < 1e-3


@slow
def test_with_an_adapter_the_base_model_drafts_and_the_reply_is_the_adapters():
    folder = CHECKPOINTS / "mistral-tiny"
    engine = engines.start(folder, speculative_config=engines.drafter(folder, 3), enable_lora=True)
    adapter = read_adapter(CHECKPOINTS / "mistral-tiny-lora-qv", engines.opened(folder, Config(enable_lora=True))[1])
    engine.handle(adapter)
    cases = expected("mistral-tiny-lora-qv")["cases"]
    tokens, _, counts = replies(engine, [engines.make_request(case, lora_key=adapter.key) for case in cases])
    assert tokens == [case["token_ids"] for case in cases]
    assert 0 < sum(num_accepted for _, num_accepted in counts) < sum(num_drafted for num_drafted, _ in counts)


@slow
def test_nan_from_a_wrong_draft_does_not_end_its_request(tmp_path):
    case = expected("eagle3-tiny")
    drafted = case["draft_token_ids"][0]
    folder = copy("llama3-tiny", tmp_path)
    for path in folder.glob("*.safetensors"):
        edit_tensors(path, lambda tensors: tensors.get("model.embed_tokens.weight", {}).__setitem__(drafted, np.nan))
    engine = engines.start(folder, speculative_config=engines.drafter(CHECKPOINTS / "eagle3-tiny", 3))
    [tokens], _, counts = replies(engine, [greedy(case["prompt_token_ids"], 8)])
    assert counts and tokens[0] == case["next_token_id"] and len(tokens) == 8 and min(tokens) >= 0
    assert replies(engine, [greedy(case["prompt_token_ids"] + tokens[:-1], 1)])[0] == [tokens[-1:]]


@pytest.mark.parametrize(
    ("draft", "slots", "sizes"),
    [("eagle3-tiny", 8, ([1, 8, 32], [1, 8])), pytest.param("qwen3.5-tiny", 1, ([1, 5], [1]), marks=slow)],
)
def test_by_default_the_engine_times_its_steps_and_that_leaves_no_trace(draft, slots, sizes):
    settings = dataclasses.replace(engines.drafter(CHECKPOINTS / draft, 4), drafts_by_batch_size=())
    engine = engines.start(CHECKPOINTS / "llama3-tiny", speculative_config=settings, max_num_seqs=slots)
    costs = engine.scheduler._speculation._policy._costs
    assert ([*costs.target], [*costs.draft]) == sizes and min(costs.target.values()) > 0
    assert engines.largest_logprob_error(engine, expected("llama3-tiny")["cases"]) < 1e-3
