"""What the prefix cache keeps of a model with recurrent layers, over the simulated device, with pages of 16 tokens."""

import random

import pytest

from jaxserve.engine.kv_cache import recurrent
from jaxserve.engine.scheduler.ngram_proposer import NgramProposer
from jaxserve.ipc.messages import NOT_A_NUMBER
from tests.support.simulated_device import VOCAB, Harness, alone

PAGE = 16
THINK = [4, 4]  # A generation prompt ends with this, and the next turn has the reply in its place.


def text(length, seed):
    return random.Random(seed).choices(range(VOCAB - 1), k=length)


def hybrid(**settings):
    return Harness(**{"tokens": 64, "pages": 200, "page_size": PAGE, "states": 16} | settings)


def run(harness, prompt, max_tokens=1, **more):
    """Returns the reply, and the number of the prompt's tokens that came from the prefix cache."""
    request = harness.add(prompt, max_tokens, **more)
    harness.finish()
    assert harness.outputs[request] == alone(harness.requests[request], hybrid=True)
    return harness.outputs[request], harness.cached.get(request, 0)


@pytest.mark.parametrize("settings", [{}, {"stages": 3}, {"drafts": 5}])
@pytest.mark.parametrize("comes_back", ["whole", "without its last tokens", "without its reasoning"])
def test_each_turn_of_a_chat_recomputes_at_most_two_pages_of_the_turn_before(comes_back, settings):
    harness = hybrid(**settings)
    history = text(40, seed=0)
    shared = 0
    for turn in range(1, 18):
        reply, cached = run(harness, history + THINK, 20 + 3 * turn)
        assert shared // PAGE * PAGE - cached <= 2 * PAGE
        if comes_back == "without its reasoning":
            shared = len(history)
            history += [0, *reply[-5:]]
        else:
            history += THINK + (reply if comes_back == "whole" else reply[:-6])
            shared = len(history) - 1
        history += text(turn, seed=turn)


def test_a_system_prompt_comes_from_the_cache_once_it_has_been_seen_twice():
    harness = hybrid()
    assert [run(harness, text(200, 0) + text(90, seed))[1] for seed in range(1, 5)] == [0, 0, 192, 192]


def test_requests_that_arrive_together_compute_their_system_prompt_twice_and_no_more():
    harness = hybrid(slots=8)
    for seed in range(1, 9):
        harness.add(text(200, 0) + text(90, seed), 2)
    harness.finish()
    assert sorted(harness.cached.values()) == [192] * 6
    assert harness.outputs == [alone(request, hybrid=True) for request in harness.requests]


@pytest.mark.parametrize("length", [96, 97, 111])
def test_choices_recompute_less_than_two_pages_each(length):
    harness = hybrid(tokens=256)
    for seed in range(4):
        harness.add(text(length, 0), 5, seed=seed, group=0)
    harness.finish()
    assert harness.cached == {1: 80, 2: 80, 3: 80}
    assert harness.outputs == [alone(request, hybrid=True) for request in harness.requests]


def test_snapshots_cost_a_prompt_no_extra_step():
    harness = hybrid(tokens=256)
    request = harness.add(text(200, 0), 1)
    harness.run_step()
    assert harness.device.computed == 200 and harness.run_step().ids == [request]


def test_a_long_prompt_can_be_left_at_its_intervals(monkeypatch):
    monkeypatch.setattr(recurrent, "SNAPSHOT_INTERVAL", 128)
    harness = hybrid()
    run(harness, text(500, 0))
    assert run(harness, text(500, 0)[:300] + THINK)[1] == 256


@pytest.mark.parametrize("drafts", [0, 7])
def test_long_replies_in_every_slot_push_no_prompt_out_of_the_cache(drafts, monkeypatch):
    monkeypatch.setattr(NgramProposer, "propose", lambda _, tokens, in_flight, most: [0] * min(most, drafts))
    harness = hybrid(slots=8, states=16, drafts=drafts)
    run(harness, text(100, 0))
    for seed in range(8):
        harness.add([seed % VOCAB], 300, seed=seed)
    harness.finish()
    assert run(harness, text(100, 0))[1] == 80


def test_the_state_after_a_rejected_draft_is_never_a_snapshot(monkeypatch):
    monkeypatch.setattr(NgramProposer, "propose", lambda _, tokens, in_flight, most: [0] * min(most, 3))
    for seed in range(5):
        harness = hybrid(drafts=3)
        reply, _ = run(harness, text(10, seed), 30)
        assert run(harness, text(10, seed) + reply, 8)[1] == 32


def test_a_preempted_request_goes_on_from_the_snapshot_of_its_reply():
    harness = hybrid()
    request = harness.add([1], 200)
    while len(harness.outputs[request]) < 150:
        harness.run_step()
    harness.scheduler._preempt(harness.scheduler._running[request])
    harness.finish()
    assert harness.outputs[request] == alone(harness.requests[request], hybrid=True)
    assert harness.device.computed < 200 + PAGE


def test_a_snapshot_is_of_no_use_to_another_salt_or_adapter_or_without_its_pages():
    harness = hybrid(pages=10)
    others = [{}, {}, {"cache_salt": "a"}, {"lora_key": "a"}, {}]
    assert [run(harness, text(100, 0), **more)[1] for more in others] == [0, 80, 0, 0, 0]


def test_a_snapshot_from_a_step_that_met_nan_is_never_used():
    """The third request computes the shared pages again, so the fourth would find all that it needs."""
    harness = hybrid(tokens=512)
    run(harness, text(200, 0) + text(90, 1))
    harness.device.spoil = True
    spoilt = harness.add(text(200, 0) + text(90, 2), 1)
    harness.finish()
    harness.device.spoil = False
    assert harness.outputs[spoilt] == [NOT_A_NUMBER]
    assert [run(harness, text(200, 0) + text(90, seed))[1] for seed in (3, 4, 5)] == [0, 0, 192]


def test_a_snapshot_that_is_taken_again_counts_as_new():
    """The first prompt's pages are evicted and its snapshot is not, so it is computed again."""
    harness = hybrid(slots=1, pages=20, states=6)
    seeds = [0, 1, 2, 3, 0, 4, 5, 0]
    assert [run(harness, text(100, seed))[1] for seed in seeds] == [0] * 7 + [80]


def call_tools(harness, history, num_calls):
    """Returns the next prompt of an agent whose replies come back whole."""
    for call in range(num_calls):
        reply, _ = run(harness, history + THINK, 40)
        history = history + THINK + reply + text(30, seed=call)
    return history


@pytest.mark.parametrize("states", [16, 7])  # With 7, replies get no snapshots.
def test_a_long_run_of_tool_calls_keeps_the_snapshot_of_its_first_turn_and_pushes_out_no_other_prompt(states):
    harness = hybrid(pages=400, states=states)
    run(harness, text(100, 1))
    call_tools(harness, text(200, 0), 30)
    assert run(harness, text(200, 0) + text(500, 2))[1] == 176  # The template has dropped the run's reasoning.
    assert run(harness, text(100, 1))[1] == 80


def test_the_last_message_of_a_conversation_can_be_edited_again_and_again():
    harness = hybrid(pages=400)
    history = call_tools(harness, text(200, 0), 10)
    for seed in range(12):
        assert len(history) - 30 - run(harness, history[:-30] + text(60, seed) + THINK, 40)[1] <= 2 * PAGE


def test_a_point_where_a_conversation_has_forked_outlasts_the_turns_of_another():
    harness = hybrid(pages=400)
    history = call_tools(harness, text(200, 0), 3)
    run(harness, history + text(60, 1))
    run(harness, history[:-30] + text(60, 2))
    call_tools(harness, text(200, 5), 10)
    assert len(history) - 30 - run(harness, history[:-30] + text(60, 3))[1] <= 2 * PAGE


def test_another_question_on_the_same_document_is_no_next_turn():
    harness = hybrid(pages=400)
    run(harness, text(100, 0))
    document = text(100, 0) + text(200, 1)
    run(harness, document + THINK)
    run(harness, document + text(60, 2))
    call_tools(harness, text(200, 5), 10)
    assert run(harness, document + text(60, 3))[1] == 272


def test_in_a_crowded_pool_the_prompts_of_running_requests_outlast_newer_snapshots():
    harness = hybrid(slots=4, states=12, pages=400)
    slow_requests = [harness.add(text(100, seed), 400) for seed in range(3)]
    for seed in range(3, 15):
        harness.add(text(50, seed), 20)
    harness.finish()
    assert [run(harness, text(100, seed) + THINK)[1] for seed in slow_requests] == [80] * 3


def test_in_a_crowded_pool_only_a_long_reply_gets_snapshots(monkeypatch):
    monkeypatch.setattr(recurrent, "LONG_REPLY", 100)
    harness = hybrid(slots=1, states=7)
    for seed, length, cached in ((0, 90, 128), (1, 90, 16), (2, 120, 144)):  # The first finds the pool empty.
        reply, _ = run(harness, text(40, seed), length)
        assert run(harness, text(40, seed) + reply)[1] == cached


@pytest.mark.parametrize("drafts", [0, 3])
def test_among_many_long_replies_those_with_snapshots_keep_them_up_to_date_and_leave_room_for_drafts(drafts):
    harness = hybrid(slots=24, states=60, pages=1000, tokens=256, drafts=drafts)
    for seed in range(24):
        harness.add(text(20, seed), 300, seed=seed)
    while len(harness.outputs[-1]) < 100:
        harness.run_step()
    assert not drafts or harness.scheduler._cache._states.room_for_drafts() >= drafts
    harness.finish()
    hits = [run(harness, request.prompt + harness.outputs[request.id])[1] for request in harness.requests[:24]]
    assert set(hits) == {0, 304} and hits.count(304) >= (4 if drafts else 9)
