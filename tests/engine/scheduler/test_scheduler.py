"""The scheduler, the page pool, the packing and the loop, over a device that is simulated in Python.

The device's "KV" for a token is a hash of everything before it, read back through the page table. So a page that is
shared, reused or freed wrongly changes the output, which is compared with that of a plain loop over one request.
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
from jaxserve.engine.scheduler import step as batch
from jaxserve.engine.scheduler.scheduler import Scheduler
from jaxserve.engine.scheduler.step import StepOutput
from jaxserve.ipc.messages import NOT_A_NUMBER, EngineRequest, SamplingOptions, TokenLogprobs
from jaxserve.planning import limits as limits_module
from jaxserve.planning.limits import Limits

VOCAB = 5  # Small, so that prefixes often match and stop ids often come.


def digest(context, token, adapter):
    return zlib.crc32(np.array([*context, token], np.int64).tobytes() + adapter.encode())


def states(tokens, adapter):
    kv = []
    for token in tokens:
        kv.append(digest(kv, token, adapter))
    return kv


def alone(order):
    kv, output = states(order.prompt + order.output, order.adapter), list(order.output)
    while len(output) < order.max_tokens:
        output.append((kv[-1] + order.sampling.seed) % VOCAB)
        if output[-1] in order.stop_ids:
            break
        kv.append(digest(kv, output[-1], order.adapter))
    return output


class Device:
    def __init__(self, limits, stages):
        self.limits, self.stages, self.computed, self.spoil = limits, stages, 0, False
        self.most_tokens, self.in_flight = limits.tokens, deque()
        self.pool = np.zeros((limits.pages + 1, limits.page_size), np.int64)
        self.table = np.zeros((limits.slots + 1, limits.table_width), int)
        self.last, self.seed, self.adapter = np.zeros((3, limits.slots + 1), int)
        self.installed = [""] * 3

    def launch(self, step):
        assert self.stages == 1 or batch.LAST_SAMPLED not in step.tokens  # Only the last stage knows what it drew.
        self.forward(step)
        self.in_flight.append(self.sample(step))
        assert len(self.in_flight) <= max(2, self.stages)

    def finish(self, masks):
        return self.in_flight.popleft()

    def forward(self, step):
        limits, size = self.limits, self.limits.page_size
        for slot, key in step.installs:
            self.installed[slot] = key
        for admission in step.admissions:
            slots, words, pages = packing.unpack_admissions(packing.pack_admissions([admission], limits))
            self.table[slots], self.seed[slots] = pages, packing.unpack_options(words.copy())["seed"][:, 1]
            self.adapter[slots] = packing.unpack_options(words.copy())["adapter"]
        assert len(step.tokens) <= limits.tokens
        bucket = limits_module.bucket(limits.token_buckets, len(step.tokens))
        tokens, *rows = packing.unpack_forward(packing.pack_forward(step, bucket, limits), bucket)
        self.hidden = []
        for slot, count, length, last_page in zip(*rows, strict=True):
            self.table[slot, max(length - 1, 0) // size] = last_page
            for position in range(length - count, length):
                token = tokens[len(self.hidden)]
                context = self.pool[self.table[slot]].ravel()[:position]
                token = self.last[slot] if token == batch.LAST_SAMPLED else token
                self.hidden.append(digest(context, token, self.installed[self.adapter[slot]]))
                self.pool[self.table[slot, position // size], position % size] = self.hidden[-1]
        self.computed += len(self.hidden)

    def sample(self, step):
        size = limits_module.bucket(self.limits.draw_buckets, len(step.draws))
        slots, places, _, _ = packing.unpack_columns(packing.pack_draws(step.draws, size, self.limits))
        drawn = np.where(self.spoil, NOT_A_NUMBER, (np.array(self.hidden)[places] + self.seed[slots]) % VOCAB)
        self.last[slots], tokens = drawn, drawn[: len(step.draws)].tolist()
        probed = [TokenLogprobs(self.hidden[probe.place], probe.token, [], []) for probe in step.probes]
        return lambda: StepOutput(tokens, [None] * len(tokens), probed, finite=not self.spoil)


class Harness:
    def __init__(self, tokens=64, slots=4, pages=16, page_size=4, caching=True, stages=1, drafts=0):
        self.limits = Limits(tokens, slots, pages, page_size, max_length=pages * page_size, drafts=drafts)
        guessing = SpeculativeConfig(drafts, 1, 3) if drafts else None
        self.device = Device(self.limits, stages)
        self.scheduler = Scheduler(
            self.limits, prefix_caching=caching, stages=stages, adapter_slots=2, speculation=guessing
        )
        self.engine = EngineCore(self.scheduler, self.device, lambda order: None)
        self.orders, self.outputs, self.cached, self.scores = [], [], {}, {}

    def add(self, prompt, max_tokens, output=(), stop_ids=(), seed=0, **more):
        order = EngineRequest(
            len(self.orders),
            list(prompt),
            list(output),
            max_tokens,
            frozenset(stop_ids),
            SamplingOptions(seed=seed),
            **more,
        )
        self.orders.append(order)
        self.outputs.append(list(output))
        self.scheduler.add(order)
        return order.id

    def run_step(self):
        report = self.engine.step()
        self.cached |= {request_id: count for request_id, count in report.started.items() if count}
        for request_id, scores in report.prompt_scores.items():
            self.scores.setdefault(request_id, []).extend((score.logprob, score.rank) for score in scores)
        for request_id, token in zip(report.ids, report.tokens, strict=True):
            self.outputs[request_id].append(token)
        return report

    def finish(self):
        # Even if each token made needed its whole context computed again, one token a step, this would be enough.
        for _ in range(10 + sum(order.max_tokens * (self.limits.max_length + 2) for order in self.orders)):
            if self.engine.idle:
                return
            self.run_step()
        raise AssertionError("some request never finished")


@settings(max_examples=400)
@given(random=st.randoms(use_true_random=True), caching=st.booleans(), stages=st.sampled_from([1, 1, 2, 3, 4]))
@pytest.mark.slow
def test_any_arrivals_aborts_and_preemptions_give_the_right_tokens_and_leak_no_page(random, caching, stages):
    page_size = random.randint(1, 5)
    drafts = random.choice([0, random.randrange(page_size), page_size - 1])
    harness = Harness(
        *(random.randint(1, most) for most in (20, 6)), random.randint(4, 14), page_size, caching, stages, drafts
    )
    longest, aborted = harness.limits.max_length, {}
    for _ in range(random.randint(1, 120)):
        action = random.random()
        if action < 0.25:
            earlier = random.randrange(len(harness.orders)) if harness.orders else None
            stem = [] if earlier is None else harness.orders[earlier].prompt + harness.outputs[earlier]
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
                group=len(harness.orders),
                adapter=random.choice(["", "", "", "a", "a", "b", "c"]),
            )
            for choice in range(random.choice([0, 0, 0, 1, 4])):  # The rest of its request: choices, and other prompts.
                order = harness.orders[-1]
                own = order.prompt if random.random() < 0.7 else random.choices(range(VOCAB), k=len(prompt))
                harness.add(own, count, seed=choice, adapter=order.adapter, group=order.group)
        elif action < 0.32 and harness.orders:
            victim = random.randrange(len(harness.orders))
            harness.scheduler.remove(victim)
            aborted.setdefault(victim, len(harness.outputs[victim]))
        else:
            harness.run_step()
    harness.finish()
    for order, output in zip(harness.orders, harness.outputs, strict=True):
        assert output == alone(order)[: aborted.get(order.id)]
        if order.id not in aborted:  # Each prompt token is scored once, by the state of the one before it.
            scored = (
                list(zip(states(order.prompt, order.adapter), order.prompt[1:], strict=False))
                if order.prompt_logprobs == 0
                else []
            )
            assert harness.scores.get(order.id, []) == scored
    assert harness.scheduler.load.used_pages == 0

    # Every page and every slot can still be had.
    whole = harness.add([1] * (longest - 1), 1)
    harness.finish()
    assert harness.outputs[whole] == alone(harness.orders[whole])
    assert sorted(harness.scheduler._free_slots) == list(range(harness.limits.slots))
    queue = harness.scheduler._queue
    assert not any([queue._groups, queue._lanes, queue._places, queue.crowds, queue.partly_running])


def test_more_long_requests_than_the_pool_holds_all_finish_without_thrashing():
    harness = Harness(pages=16, caching=False)
    for seed in range(8):
        harness.add([seed % VOCAB] * 8, 40, seed=seed)
    harness.finish()
    assert harness.outputs == [alone(order) for order in harness.orders]
    assert harness.scheduler.load.preemptions > 0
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
    assert harness.outputs == [alone(order) for order in harness.orders]


def test_an_abort_frees_the_pages_at_once_even_with_a_step_in_flight():
    harness = Harness()
    request = harness.add([1] * 20, 30)
    assert harness.run_step().load.used_pages == 5
    harness.scheduler.remove(request)
    report = harness.run_step()
    assert (report.ids, report.load.used_pages) == ([], 0)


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
    assert harness.outputs == [[NOT_A_NUMBER], alone(harness.orders[1])]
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
