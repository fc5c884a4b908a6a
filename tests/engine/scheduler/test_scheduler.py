"""The scheduler, the cache manager, the packing and the loop, over a device that is simulated in Python.

The device has one layer for each cache group. A layer stores its input as a token's "KV", and its output is a hash of
the KV in its window, read back through the page table. So a page that is shared, reused or released wrongly changes the
tokens, which are compared with those of a plain loop over one request.
"""

import zlib
from collections import deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.engine.core import EngineCore
from jaxserve.engine.runner import packing
from jaxserve.engine.scheduler.scheduler import Scheduler
from jaxserve.engine.scheduler.step import LAST_SAMPLED, StepOutput
from jaxserve.ipc.messages import NOT_A_NUMBER, EngineRequest, SamplingOptions, TokenLogprobs
from jaxserve.planning.cache_layout import CacheLayout
from jaxserve.planning.limits import Limits, bucket

VOCAB = 5  # Small, so that prefixes often match and stop ids often come.
FULL = (None,)


def embed(token, position, lora):
    return zlib.crc32(f"{token} {position} {lora}".encode())


def attend(kv, window):
    return zlib.crc32(np.array(kv[-window:] if window else kv, np.int64).tobytes())


def hidden_states(tokens, lora, windows):
    states = [embed(token, position, lora) for position, token in enumerate(tokens)]
    for window in windows:
        states = [attend(states[: position + 1], window) for position in range(len(states))]
    return states


def alone(request, windows=FULL):
    caches = [[] for _ in windows]
    tokens = request.prompt + request.output
    for position in range(len(request.prompt) + request.max_tokens - 1):
        state = embed(tokens[position], position, request.lora_key)
        for cache, window in zip(caches, windows, strict=True):
            cache.append(state)
            state = attend(cache, window)
        if position == len(tokens) - 1:
            tokens.append((state + request.sampling.seed) % VOCAB)
            if tokens[-1] in request.stop_ids:
                break
    return tokens[len(request.prompt) :]


class Device:
    def __init__(self, limits, stages):
        self.limits = limits
        self.stages = stages
        self.computed = 0
        self.spoil = False
        self.in_flight = deque()
        self.pool = np.zeros((limits.num_pages + 1, limits.page_size), np.int64)
        self.tables = np.zeros((limits.max_num_seqs + 1, limits.cache.num_groups, limits.page_table_width), int)
        self.last, self.seed, self.lora_slot = np.zeros((3, limits.max_num_seqs + 1), int)
        self.loras = [""] * 3

    def launch(self, step):
        assert self.stages == 1 or LAST_SAMPLED not in step.tokens  # Only the last stage knows what it sampled.
        self.forward(step)
        self.in_flight.append(self.sample(step))
        assert len(self.in_flight) <= max(2, self.stages)

    def finish(self, masks):
        return self.in_flight.popleft()

    def forward(self, step):
        limits = self.limits
        for slot, key in step.lora_loads:
            self.loras[slot] = key
        for new_request in step.new_requests:
            slots, words, tables = packing.unpack_new_requests(packing.pack_new_requests([new_request], limits), limits)
            options = packing.unpack_options(words.copy())
            self.tables[slots] = tables
            self.seed[slots] = options["seed"][:, 1]
            self.lora_slot[slots] = options["lora_slot"]
        assert len(step.tokens) <= limits.max_num_batched_tokens
        size = bucket(limits.token_buckets, len(step.tokens))
        inputs = packing.unpack_forward(packing.pack_forward(step, size, limits), size, limits)
        for group, slot, column, page in inputs.page_updates:
            self.tables[slot, group, column] = page

        rows = zip(inputs.slots, inputs.num_tokens, inputs.lengths, strict=True)
        places = [(slot, position) for slot, count, length in rows for position in range(length - count, length)]
        self.hidden = []
        for token, (slot, position) in zip(inputs.tokens, places, strict=False):
            token = self.last[slot] if token == LAST_SAMPLED else token
            self.hidden.append(embed(token, position, self.loras[self.lora_slot[slot]]))
        for group, window in enumerate(limits.cache.windows):
            tables = self.tables[:, group]
            for state, (slot, position) in zip(self.hidden, places, strict=True):  # All writes precede all reads.
                self.pool[tables[slot, position // limits.page_size], position % limits.page_size] = state
            self.hidden = [attend(self.pool[tables[slot]].ravel()[: at + 1], window) for slot, at in places]
        self.computed += len(self.hidden)

    def sample(self, step):
        size = bucket(self.limits.sample_buckets, len(step.sample_rows))
        slots, indices, _, _ = packing.unpack_columns(packing.pack_sample_rows(step.sample_rows, size, self.limits))
        sampled = np.where(self.spoil, NOT_A_NUMBER, (np.array(self.hidden)[indices] + self.seed[slots]) % VOCAB)
        self.last[slots] = sampled
        tokens = sampled[: len(step.sample_rows)].tolist()
        scores = [TokenLogprobs(self.hidden[row.token_index], row.token, [], []) for row in step.prompt_logprob_rows]
        return lambda: StepOutput(tokens, [None] * len(tokens), scores, finite=not self.spoil)


class Harness:
    def __init__(self, tokens=64, slots=4, pages=16, page_size=4, caching=True, stages=1, drafts=0, windows=FULL):
        layout = CacheLayout(page_size, windows)
        longest = layout.longest_request(pages, 4 * pages * page_size, tokens)
        self.limits = Limits(tokens, slots, pages, longest, layout, max_drafts=drafts)
        self.device = Device(self.limits, stages)
        self.scheduler = Scheduler(
            self.limits,
            prefix_caching=caching,
            num_stages=stages,
            num_lora_slots=2,
            speculation=SpeculativeConfig(drafts, 1, 3) if drafts else None,
        )
        self.engine = EngineCore(self.scheduler, self.device, lambda command: None)
        self.requests = []
        self.outputs = []
        self.cached = {}
        self.scores = {}

    def add(self, prompt, max_tokens, output=(), stop_ids=(), seed=0, **more):
        request = EngineRequest(
            len(self.requests),
            list(prompt),
            list(output),
            max_tokens,
            frozenset(stop_ids),
            SamplingOptions(seed=seed),
            **more,
        )
        self.requests.append(request)
        self.outputs.append(list(output))
        self.scheduler.add(request)
        return request.id

    def run_step(self):
        output = self.engine.step()
        self.cached |= {request_id: count for request_id, count in output.started.items() if count}
        for request_id, scores in output.prompt_logprobs.items():
            self.scores.setdefault(request_id, []).extend((score.logprob, score.rank) for score in scores)
        for request_id, token in zip(output.ids, output.tokens, strict=True):
            self.outputs[request_id].append(token)
        return output

    def finish(self):
        # Even if each token made needed its whole context computed again, one token a step, this would be enough.
        for _ in range(10 + sum(request.max_tokens * (self.limits.max_model_len + 2) for request in self.requests)):
            if self.engine.idle:
                return
            self.run_step()
        raise AssertionError("some request never finished")


windows = st.lists(st.none() | st.integers(1, 12), min_size=1, max_size=3).map(tuple)


@settings(max_examples=400)
@given(
    random=st.randoms(use_true_random=True),
    caching=st.booleans(),
    stages=st.sampled_from([1, 1, 2, 3, 4]),
    windows=st.just(FULL) | windows,
)
@pytest.mark.slow
def test_any_arrivals_aborts_and_preemptions_give_the_right_tokens_and_leak_no_page(random, caching, stages, windows):
    harness = Harness(
        tokens=random.randint(1, 20),
        slots=random.randint(1, 6),
        pages=random.randint(4, 14) * len(windows),
        page_size=random.randint(1, 5),
        caching=caching,
        stages=stages,
        drafts=random.choice([0, random.randint(0, 7)]),
        windows=windows,
    )
    longest, aborted = min(harness.limits.max_model_len, 120), {}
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
            )
            for choice in range(random.choice([0, 0, 0, 1, 4])):  # The rest of its request: choices, and other prompts.
                request = harness.requests[-1]
                own = request.prompt if random.random() < 0.7 else random.choices(range(VOCAB), k=len(prompt))
                harness.add(own, count, seed=choice, lora_key=request.lora_key, group=request.group)
        elif action < 0.32 and harness.requests:
            victim = random.randrange(len(harness.requests))
            harness.scheduler.remove(victim)
            aborted.setdefault(victim, len(harness.outputs[victim]))
        else:
            harness.run_step()
    harness.finish()
    for request, output in zip(harness.requests, harness.outputs, strict=True):
        assert output == alone(request, windows)[: aborted.get(request.id)]
        if request.id not in aborted:  # Each prompt token is scored once, by the state of the one before it.
            scored = (
                list(zip(hidden_states(request.prompt, request.lora_key, windows), request.prompt[1:], strict=False))
                if request.prompt_logprobs == 0
                else []
            )
            assert harness.scores.get(request.id, []) == scored
    assert harness.scheduler.stats.used_pages == 0

    # Every page and every slot can still be had.
    whole = harness.add([1] * (harness.limits.max_model_len - 1), 1)
    harness.finish()
    assert harness.outputs[whole] == alone(harness.requests[whole], windows)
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
