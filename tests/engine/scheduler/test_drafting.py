"""When and how much a drafter drafts, over the simulated device."""

import pytest

from jaxserve.engine.scheduler.ngram_proposer import NgramProposer
from jaxserve.engine.scheduler.step import ON_DEVICE
from jaxserve.ipc.messages import NOT_A_NUMBER, StepCosts
from tests.support.simulated_device import VOCAB, Harness, alone

METHODS = ["draft_model", "eagle3"]
# Up to 16 tokens cost no more than one. A draft token costs a tenth of that, and more in a large batch.
COSTS = StepCosts(target={1: 1.0, 16: 1.0, 64: 4.0}, draft={1: 0.1, 16: 0.2})
NEVER = 10**9


def drafting(method, wrong_every=4, **settings):
    sizes = {"slots": 32, "pages": 600, "page_size": 8, "drafts": 7, "costs": COSTS}
    harness = Harness(method=method, **sizes | settings)
    harness.device.drafter.wrong_every = wrong_every
    return harness


def run(harness, num_steps):
    """Returns the number of drafts that each step checked for a request, on average."""
    outputs = [harness.run_step() for _ in range(num_steps)]
    return [sum(drafted for drafted, _ in output.drafts) / max(len(output.drafts), 1) for output in outputs]


@pytest.mark.parametrize("states", [0, 40], ids=["attention", "recurrent"])
@pytest.mark.parametrize("method", [*METHODS, "ngram"])
def test_a_step_with_drafts_is_launched_before_the_host_has_heard_of_those_before_it(method, states, monkeypatch):
    harness = Harness(method=method, drafts=3, pages=40, states=states)
    if method == "ngram":
        monkeypatch.setattr(NgramProposer, "propose", lambda *_: [1, 2])
        monkeypatch.setattr(NgramProposer, "wants_result", False)
    launched = []
    real = harness.device.launch
    harness.device.launch = lambda step: launched.append((step, len(harness.device.in_flight))) or real(step)
    harness.add([1, 2, 3], 60)
    harness.finish()
    assert harness.outputs == [alone(harness.requests[0], hybrid=states > 0)]
    with_drafts = [(step.tokens[0], num_in_flight) for step, num_in_flight in launched if step.num_drafts]
    assert len(with_drafts) > 10 and set(with_drafts[:-1]) == {(ON_DEVICE, 1)}


@pytest.mark.parametrize(("num_others", "waits"), [(0, True), (3, True), (4, False)])
def test_prompt_lookup_waits_for_the_result_of_unsure_drafts_unless_that_holds_up_many(num_others, waits, monkeypatch):
    monkeypatch.setattr(NgramProposer, "propose", lambda _, tokens, *__: [1, 2] if tokens[0] else [])
    harness = Harness(drafts=3, slots=8, pages=200)
    for first_token in [1] + [0] * num_others:
        harness.add([first_token], 60)
    run(harness, 10)
    launched = []
    real = harness.device.launch
    harness.device.launch = lambda step: launched.append(step) or real(step)
    run(harness, 10)
    assert {step.tokens[0] != ON_DEVICE for step in launched} == {waits}


@pytest.mark.parametrize("wrong_every", [1, 3, 7, NEVER])
def test_the_next_turn_of_a_recurrent_model_starts_from_a_snapshot_near_the_end_of_a_drafted_reply(wrong_every):
    for length in range(40, 56):
        harness = drafting("eagle3", wrong_every, states=120, slots=2, costs=None)
        harness.add([1, 2, 3] * 9, length)
        harness.finish()
        next_turn = harness.requests[0].prompt + harness.outputs[0]
        harness.add([*next_turn, 4], 9)
        harness.finish()
        assert harness.outputs[1] == alone(harness.requests[1], hybrid=True)
        assert harness.cached[1] == (len(next_turn) - 1) // 8 * 8


@pytest.mark.parametrize("method", METHODS)
def test_it_drafts_more_the_more_is_accepted(method):
    settled = []
    for wrong_every in (2, 4, NEVER):
        harness = drafting(method, wrong_every)
        harness.add([1, 2, 3], 400)
        settled.append(run(harness, 40)[-1])
    assert 0 < settled[0] < settled[1] < settled[2] == 7


@pytest.mark.parametrize("method", METHODS)
def test_drafts_that_are_always_wrong_become_rare_and_come_back_when_they_are_right(method):
    harness = drafting(method, wrong_every=1)
    harness.add([1, 2, 3], 700)
    run(harness, 100)
    assert 0 < sum(run(harness, 200)) < 30
    harness.device.drafter.wrong_every = NEVER
    assert max(run(harness, 60)) == 7


@pytest.mark.parametrize("method", METHODS)
def test_it_drafts_less_as_the_batch_grows_down_to_nothing(method):
    settled = []
    for batch_size in (1, 4, 8, 32):
        harness = drafting(method, wrong_every=5)
        for seed in range(batch_size):
            harness.add([seed % VOCAB], 200, seed=seed)
        settled.append(run(harness, 20)[-1])
    assert settled[0] > settled[1] > settled[2] > settled[3] == 0


def test_a_step_that_is_larger_than_any_that_was_timed_is_not_taken_to_be_cheap():
    harness = drafting("draft_model", NEVER, costs=StepCosts(target={1: 1.0, 32: 1.1}, draft={1: 0.1, 16: 0.1}))
    for seed in range(32):
        harness.add([seed % VOCAB], 30, seed=seed)
    assert not any(run(harness, 20))


def test_a_draft_model_reads_nothing_in_a_full_batch_and_catches_up_for_the_requests_that_remain():
    harness = drafting("draft_model")
    for seed in range(32):
        harness.add([seed % VOCAB] * 2, 120 if seed == 0 else 20, seed=seed)
    run(harness, 18)
    assert harness.device.drafter.num_read == 0
    assert run(harness, 10)[-1] > 0
    harness.finish()
    assert harness.outputs == [alone(request) for request in harness.requests]


def test_a_draft_model_does_not_read_a_long_prompt_for_a_short_reply():
    harness = drafting("draft_model")
    harness.add([1, 2, 3] * 150, 6)
    harness.finish()
    assert harness.device.drafter.num_read == 0


def test_a_draft_model_finds_its_kv_in_the_prefix_cache_only_where_it_has_computed_it():
    harness = drafting("draft_model", costs=None, tokens=128)
    prompt = [1, 2, 3, 4] * 20
    num_read = []
    for max_tokens in (1, 4, 4):  # The first reply is too short for a draft.
        harness.device.drafter.num_read = 0
        harness.add(prompt, max_tokens)
        harness.finish()
        num_read.append(harness.device.drafter.num_read)
    assert harness.cached == {1: 72, 2: 72} and num_read == [0, 82, 10]


@pytest.mark.parametrize("method", METHODS)
def test_the_users_number_for_a_batch_size_is_taken_whatever_is_accepted(method):
    harness = drafting(method, wrong_every=1, costs=None, by_batch_size=((1, 1, 5), (2, 3, 2)))
    harness.add([1], 200)
    assert run(harness, 50)[-1] == 5
    harness.add([2], 200)
    assert run(harness, 10)[-1] == 2


def test_more_requests_than_a_gpus_largest_step_has_tokens_all_finish():
    harness = drafting("eagle3", tokens=8, gpu=True)
    for seed in range(12):
        harness.add([seed % VOCAB], 9, seed=seed)
    harness.finish()
    assert harness.outputs == [alone(request) for request in harness.requests]


@pytest.mark.parametrize("method", METHODS)
def test_a_request_whose_own_logits_are_nan_still_fails(method):
    harness = drafting(method)
    harness.add([1, 2, 3], 100)
    assert run(harness, 5)[-1] > 0
    harness.device.spoil = True
    harness.finish()
    *tokens, last = harness.outputs[0]
    assert last == NOT_A_NUMBER and tokens == alone(harness.requests[0])[: len(tokens)]
