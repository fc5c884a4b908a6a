"""Chat traffic through the real scheduler, on a device that only keeps time as an H100's matmuls would."""

import dataclasses
import random
from collections import deque

import pytest

from jaxserve.engine.core import EngineCore
from jaxserve.engine.scheduler.scheduler import Scheduler
from jaxserve.engine.scheduler.step import StepOutput
from jaxserve.ipc.messages import EngineRequest, SamplingOptions
from jaxserve.planning.cache_layout import CacheLayout
from jaxserve.planning.limits import Limits, bucket
from jaxserve_sharding.gpus import GPUS

LIMITS = Limits(8192, 256, 28_000, 8192, CacheLayout(16), gpu=True)

# Up to this many rows, a 16-bit matmul waits for its weights. Beyond it, time grows with the rows.
RIDGE = GPUS["h100"].teraflops * 1e12 / (GPUS["h100"].bandwidth * 1e9)


class Device:
    def __init__(self):
        self.sizes = []
        self.in_flight = deque()

    def launch(self, step):
        self.sizes.append(len(step.tokens))
        self.in_flight.append(len(step.sample_rows))

    def finish(self, masks):
        num_rows = self.in_flight.popleft()
        return lambda: StepOutput([1] * num_rows, [None] * num_rows, [])


def engine_with(limits):
    device = Device()
    return EngineCore(Scheduler(limits, prefix_caching=False), device, lambda command: None), device


def add(engine, request_id, prompt_length, reply_length, group=None):
    prompt = [request_id] * prompt_length
    engine.handle(EngineRequest(request_id, prompt, [], reply_length, frozenset(), SamplingOptions(), group=group))


def replay(limits, clients, median_prompt):
    """Each client sends its next request when its last has ended. Returns the number of tokens in each step."""
    engine, device = engine_with(limits)
    rng = random.Random(0)
    for request_id in range(4 * clients):
        while engine.scheduler.stats.running + engine.scheduler.stats.waiting >= clients:
            engine.step()
        prompt_length = min(int(median_prompt * rng.lognormvariate(0, 1)) + 1, 6000)
        add(engine, request_id, prompt_length, min(int(150 * rng.lognormvariate(0, 0.8)) + 1, 2000))
    return device.sizes


def matmul_time(sizes):
    return sum(max(size, RIDGE) for size in sizes)


def padded(sizes):
    return [bucket(LIMITS.token_buckets, size) for size in sizes]


@pytest.mark.parametrize(("clients", "median_prompt"), [(256, 200), (256, 700), (64, 700)])
def test_chat_traffic_loses_under_4_percent_of_its_matmul_time_to_padding(clients, median_prompt):
    sizes = replay(LIMITS, clients, median_prompt)
    loss = matmul_time(padded(sizes)) / matmul_time(sizes) - 1
    assert loss < 0.04

    # A scheduler that is told of no GPU ignores the buckets. The saving must be real, and not spent on more steps.
    plain_sizes = replay(dataclasses.replace(LIMITS, gpu=False), clients, median_prompt)
    plain_loss = matmul_time(padded(plain_sizes)) / matmul_time(plain_sizes) - 1
    print(f"| {clients} | {median_prompt} | {loss:.1%} | {plain_loss:.1%} |")
    assert matmul_time(padded(sizes)) < 0.96 * matmul_time(padded(plain_sizes))


@pytest.mark.parametrize(
    ("prompt_length", "steps"), [(200, [200]), (513, [513]), (1025, [1024, 1]), (1500, [1500]), (4200, [4096, 104])]
)
def test_a_lone_prompt_is_cut_only_where_two_steps_take_less_time_than_one(prompt_length, steps):
    engine, device = engine_with(LIMITS)
    add(engine, 0, prompt_length, 1)
    while not engine.idle:
        engine.step()
    assert device.sizes == steps


@pytest.mark.parametrize(
    ("num_tokens", "num_rows", "size"), [(32, 32, 32), (12, 12, 16), (8, 1, 8), (9, 1, 48), (32, 30, 48), (60, 1, 64)]
)
def test_only_a_few_tokens_of_a_prompt_go_to_a_bucket_that_has_no_prefill_kernel(num_tokens, num_rows, size):
    assert LIMITS.token_bucket(num_tokens, num_rows) == size
    assert dataclasses.replace(LIMITS, max_num_batched_tokens=20).token_bucket(12, 1) == 20


def engine_with_streams(num_streams):
    engine, device = engine_with(LIMITS)
    for request_id in range(num_streams):
        add(engine, request_id, 1, 1000)
    for _ in range(3):
        engine.step()
    device.sizes.clear()
    return engine, device


@pytest.mark.parametrize("num_streams", [10, 240, 255])
@pytest.mark.parametrize("prompt_length", [100, 600, 1100, 3300])
def test_a_prompt_takes_at_most_three_steps_however_near_to_an_edge_the_streams_are(num_streams, prompt_length):
    engine, device = engine_with_streams(num_streams)
    add(engine, num_streams, prompt_length, 1)
    for _ in range(3):
        engine.step()
    assert sum(device.sizes) == 3 * num_streams + prompt_length


def test_a_list_of_prompts_fills_the_steps():
    engine, device = engine_with_streams(10)
    for request_id in range(10, 110):
        add(engine, request_id, 600, 1, group=1)
    for _ in range(3):
        engine.step()
    assert device.sizes == [8192] * 3
