"""The scheduler and the cache manager, over the simulated device."""

from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.engine.kv_cache import recurrent
from jaxserve.engine.scheduler import ngram_proposer
from jaxserve.ipc.messages import NOT_A_NUMBER
from tests.support.simulated_copies import SimulatedHosts
from tests.support.simulated_device import FULL, VOCAB, Harness, alone, hidden_states

windows = st.lists(st.none() | st.integers(1, 12), min_size=1, max_size=3).map(tuple)


@settings(max_examples=400)
@given(
    random=st.randoms(use_true_random=True),
    caching=st.booleans(),
    stages=st.sampled_from([1, 1, 2, 3, 4]),
    windows=st.just(FULL) | windows,
    hybrid=st.booleans(),
    host_cache=st.booleans(),
)
@pytest.mark.slow
def test_any_arrivals_aborts_preemptions_and_crashes_give_the_right_tokens_and_leak_nothing(
    random, caching, stages, windows, hybrid, host_cache
):
    margins = {"PROMPT_MARGIN": random.randint(1, 8), "REPLY_MARGIN": random.randint(0, 8)}
    margins["LONG_REPLY"] = random.choice([0, 8])
    limits = {"SNAPSHOT_INTERVAL": random.randint(3, 40), "MAX_EXTRA_SEGMENTS": random.choice([1, 3, 128])}
    # As they are, such short requests would not meet them.
    streak = mock.patch.object(ngram_proposer, "_SURE_STREAK", random.choice([0, 0, 48]))
    with mock.patch.multiple(recurrent, **margins, **limits), streak:
        run_random_traffic(random, caching or host_cache, stages, windows, hybrid, host_cache)


def run_random_traffic(random, caching, stages, windows, hybrid, host_cache):
    hosts = None
    if host_cache:
        num_bytes = 4096 + random.choice([2, 8, 64]) * 1024
        hosts = SimulatedHosts(num_bytes, random.choice([1, 1, 2]), random.choice([0.2, 0.7, 1]), random.random())
    slots = random.randint(1, 6)
    page_size = random.randint(1, 5)
    drafts = random.choice([0, random.randint(0, 7)])
    method = "ngram"
    if None in windows and page_size > 1 and random.random() < 0.4:
        method = random.choice(["draft_model", "eagle3"])
        drafts = random.randint(1, page_size - 1)
    harness = Harness(
        tokens=random.randint(1 if method == "ngram" else drafts + 1, 20),
        slots=slots,
        pages=random.randint(4, 14) * len(windows),
        page_size=page_size,
        caching=caching,
        stages=stages,
        drafts=drafts,
        method=method,
        by_batch_size=tuple((size, size, random.choice([0, 1, 7, 7])) for size in range(1, slots + 1)),
        windows=windows,
        states=hybrid * (slots + caching + random.choice([0, 1, 3, 8, 40])),
        hosts=hosts,
        pages_per_copy=random.randint(1, 4),
    )
    longest, aborted = min(harness.limits.max_model_len, 120), {}
    priorities = random.choice([[0], [-1, 0, 0, 7]])
    for _ in range(random.randint(1, 120)):
        action = random.random()
        if action < 0.25:
            earlier = random.randrange(len(harness.requests)) if harness.requests else None
            stem = [] if earlier is None else harness.requests[earlier].prompt + harness.outputs[earlier]
            prompt = stem[: random.randint(0, longest)] + random.choices(range(VOCAB), k=longest)
            prompt = prompt[: random.randint(1, random.choice([longest // 2, longest - 1]))]
            count = random.randint(1, longest - len(prompt))
            made = random.choices(range(VOCAB), k=random.choice([0, 0, count // 2]))
            harness.add(
                prompt,
                count,
                made,
                random.choice([(), (), (0,)]),
                random.randrange(VOCAB),
                prompt_logprobs=random.choice([None, None, 0]),
                group=len(harness.requests),
                lora_key=random.choice(["", "", "", "a", "a", "b", "c"]),
                priority=random.choice(priorities),
            )
            for choice in range(random.choice([0, 0, 0, 1, 4])):  # The rest of its request: choices, and other prompts.
                request = harness.requests[-1]
                own = request.prompt if random.random() < 0.7 else random.choices(range(VOCAB), k=len(prompt))
                harness.add(
                    own, count, seed=choice, lora_key=request.lora_key, group=request.group, priority=request.priority
                )
        elif action < 0.32 and harness.requests:
            victim = random.randrange(len(harness.requests))
            harness.scheduler.remove(victim)
            aborted.setdefault(victim, len(harness.outputs[victim]))
        elif action < 0.35 and hosts:
            harness.crash()
        elif action < 0.36 and hosts:
            hosts.damage(40)
        else:
            harness.run_step()
    harness.finish()
    for request, output in zip(harness.requests, harness.outputs, strict=True):
        assert output == alone(request, windows, hybrid)[: aborted.get(request.id)]
        if request.id not in aborted:  # Each prompt token is scored once, by the state of the one before it.
            states = hidden_states(request.prompt, request.lora_key, windows, hybrid)
            scored = list(zip(states, request.prompt[1:], strict=False)) if request.prompt_logprobs == 0 else []
            assert harness.scores.get(request.id, []) == scored
    assert harness.scheduler.stats.used_pages == 0
    if states := harness.scheduler._cache._states:
        assert states._pool.num_free == harness.limits.num_states and not any(states._pool._ref_counts)
        assert not any([states._promised, states._num_kept_replies, states._num_running])

    # Every page and every slot can still be had.
    whole = harness.add([1] * (harness.limits.max_model_len - 1), 1)
    harness.finish()
    assert harness.outputs[whole] == alone(harness.requests[whole], windows, hybrid)
    assert sorted(harness.scheduler._free_slots) == list(range(harness.limits.max_num_seqs))
    queue = harness.scheduler._queue
    assert not any([queue._groups, queue._lanes, queue._entries, queue.large_groups, queue.partly_running])


def test_more_long_requests_than_the_pool_holds_all_finish_without_thrashing():
    harness = Harness(pages=16, caching=False)
    for seed in range(8):
        harness.add([seed % VOCAB] * 8, 40, seed=seed)
    harness.finish()
    assert harness.outputs == [alone(request) for request in harness.requests]
    assert harness.scheduler.stats.preemptions > 0
    assert harness.device.computed < 2 * 8 * 48


def test_running_requests_get_a_token_in_every_step_of_a_long_prompt():
    harness = Harness(tokens=8, pages=40)
    first = harness.add([1], 30)
    harness.run_step()
    harness.add([2] * 100, 1)
    assert [harness.run_step().ids for _ in range(12)] == [[first]] * 12


@pytest.mark.parametrize(("stages", "streams"), [(2, 1), (3, 7), (4, 5), (4, 16)])
def test_in_a_pipeline_no_stream_falls_behind_the_others(stages, streams):
    harness = Harness(slots=16, pages=400, stages=stages)
    for seed in range(streams):
        harness.add([1, seed % VOCAB], 50, seed=seed)
    while not harness.engine.idle:
        harness.run_step()
        assert max(map(len, harness.outputs)) - min(map(len, harness.outputs)) <= 1
    assert harness.outputs == [alone(request) for request in harness.requests]


def test_an_abort_frees_the_pages_at_once_even_with_a_step_in_flight():
    harness = Harness()
    request = harness.add([1] * 20, 30)
    assert harness.run_step().stats.used_pages == 5
    harness.scheduler.remove(request)
    output = harness.run_step()
    assert (output.ids, output.stats.used_pages) == ([], 0)


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    harness = Harness()
    for last in range(3):
        harness.add([1] * 16 + [last], 1)
    harness.finish()
    assert harness.cached == {1: 16, 2: 16}
    assert harness.device.computed == 16 + 3


@pytest.mark.parametrize("group", [None, 0])
def test_a_common_prefix_that_takes_many_steps_is_computed_once_too(group):
    harness = Harness(tokens=8, pages=60)
    for tail in ([2] * 40, [3], [4]):
        harness.add([1] * 40 + tail, 1, group=group)
    harness.finish()
    assert harness.device.computed == 40 + 42


@pytest.mark.parametrize("stages", [1, 3])
def test_no_choice_has_a_token_before_the_first_has_all_of_its_prompts_scores(stages):
    harness = Harness(tokens=8, pages=60, stages=stages)
    harness.add([1] * 41, 1)  # The prefix cache then has the prompt, which only the first choice has to compute.
    harness.finish()
    first = harness.add([1] * 41, 3, prompt_logprobs=0, group=0)
    second = harness.add([1] * 41, 3, group=0)
    while not harness.outputs[second]:
        harness.run_step()
    assert len(harness.scores[first]) == 40


def test_the_next_turn_of_a_conversation_reuses_the_last_reply():
    harness = Harness()
    harness.add([1] * 6, 11)
    harness.finish()
    harness.add([1] * 6 + harness.outputs[0] + [2], 1)
    harness.finish()
    assert harness.cached == {1: 16}


def test_the_least_recently_used_prefix_is_the_one_evicted():
    harness = Harness(pages=5)
    for token in (1, 2, 1, 3, 1, 2):  # Each prompt caches two pages, and needs a third.
        harness.add([token] * 9, 1)
        harness.finish()
    assert harness.cached == {2: 8, 4: 8}


def test_a_request_that_met_nan_leaves_nothing_in_the_cache():
    harness = Harness()
    for harness.device.spoil in (True, False):
        harness.add([1] * 9, 3)
        harness.finish()
    assert harness.outputs == [[NOT_A_NUMBER], alone(harness.requests[1])]
    assert harness.cached == {}


def test_nan_in_a_prompt_that_is_given_up_before_its_first_token_stays_out_of_the_cache_too():
    harness = Harness(tokens=8)
    harness.device.spoil = True
    given_up = harness.add([1] * 30, 3)
    harness.run_step()
    harness.scheduler.remove(given_up)
    harness.finish()
    harness.device.spoil = False
    harness.add([1] * 30, 3)
    harness.finish()
    assert harness.cached == {}


def test_only_requests_with_the_same_salt_share_pages():
    harness = Harness()
    for salt in ("", "a", "b", "a", ""):
        harness.add([1] * 9, 1, cache_salt=salt)
        harness.finish()
    assert harness.cached == {3: 8, 4: 8}


def test_a_sliding_window_holds_only_its_window_and_one_chunk_however_long_the_request():
    harness = Harness(tokens=8, pages=50, windows=(12,))
    harness.add([1, 2, 3] * 100, 200)
    most_pages = 0
    while not harness.engine.idle:
        most_pages = max(most_pages, harness.run_step().stats.used_pages)
    assert harness.outputs == [alone(harness.requests[0], (12,))]
    assert most_pages <= (12 + 8) // 4 + 1


def test_with_sliding_windows_many_more_requests_run_at_once():
    def most_running(windows):
        harness = Harness(slots=16, pages=120, windows=windows)
        for first in range(16):
            harness.add([first // VOCAB, first % VOCAB] * 50, 60)
        most = 0
        while not harness.engine.idle:
            most = max(most, harness.run_step().stats.running)
        assert harness.outputs == [alone(request, windows) for request in harness.requests]
        return most

    assert (most_running(FULL), most_running((8,))) == (4, 16)


@pytest.mark.parametrize("windows", [(8,), (None, 8), (8, 20, None)])
def test_the_next_turn_reuses_the_windows_at_the_end_of_the_last(windows):
    harness = Harness(tokens=8, pages=24 * len(windows), windows=windows)
    harness.add([1, 2, 3] * 20, 21)
    harness.finish()
    harness.add([1, 2, 3] * 20 + harness.outputs[0] + [2], 3)
    harness.finish()
    assert harness.cached == {1: 80}
    assert harness.outputs[1] == alone(harness.requests[1], windows)


def test_a_prefix_hit_ends_where_every_group_still_has_what_it_needs():
    """The pool holds the first prompt's full-attention pages, but only the later ones of its sliding window."""
    windows = None, 8
    harness = Harness(tokens=8, pages=40, windows=windows)
    prompt = [1, 2, 3, 4] * 25
    for shared_tokens in (100, 96, 20):
        harness.add([*prompt[:shared_tokens], 0], 1)
        harness.finish()
    assert harness.cached == {1: 96}
    assert harness.outputs == [alone(request, windows) for request in harness.requests]


def test_a_page_that_is_computed_again_is_not_evicted_before_the_pages_after_it():
    """A prompt's last token is always computed, so the second request computes the page that the first left."""
    harness = Harness(pages=7)
    for prompt, max_tokens in (([1] * 4, 1), ([1] * 4, 9), ([2] * 13, 1)):
        harness.add(prompt, max_tokens)
        harness.finish()
    harness.add([1] * 4 + harness.outputs[1], 1)
    harness.finish()
    assert harness.cached == {3: 12}
