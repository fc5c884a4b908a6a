"""Where requests go, and when. The dispatcher and the schedulers are the real ones."""

import random

import pytest

from jaxserve.frontend.routing import prefix_map
from jaxserve.frontend.routing.prefix_map import PrefixMap, hash_chunks
from jaxserve.ipc.messages import EngineRequest, SamplingOptions
from tests.support.replicas import KILLED, Replicas, is_whole


def words(rng, count):
    return [rng.randrange(10, 400) for _ in range(count)]


def converse(server, num_users, system_tokens):
    """Each user has five turns, with a pause before each. Returns the share of prompt tokens that were cached."""
    rng = random.Random(0)
    system = words(rng, system_tokens)

    def user():
        history = system
        for _ in range(5):
            for _ in range(rng.randrange(20)):
                yield
            history = history + words(rng, rng.randrange(5, 40))
            [choice] = server.ask(history, max_tokens=rng.randrange(10, 30)).choices
            while not choice.finish_reason:
                yield
            history = history + choice.tokens

    users = [user() for _ in range(num_users)]
    while users := [each for each in users if next(each, "done") != "done"]:
        server.tick()
    return server.total("vllm:prefix_cache_hits_total") / server.total("vllm:prefix_cache_queries_total")


@pytest.mark.parametrize(
    ("count", "slots", "system_tokens"), [(2, 32, 0), (2, 32, 100), (2, 4, 0), (4, 32, 100)], ids=str
)
def test_conversations_keep_their_prefix_hits_and_use_every_replica(count, slots, system_tokens):
    options = {"slots": slots, "pages": 2000, "max_length": 600}
    alone = converse(Replicas(1, **options), 24, system_tokens)
    server = Replicas(count, **options)
    assert converse(server, 24, system_tokens) >= 0.9 * alone > 0.4
    tokens = [engine.generated_tokens for engine in server.metrics.engines]
    assert min(tokens) > 0.5 * sum(tokens) / count


def test_a_shared_system_prompt_is_spread_over_the_replicas():
    server = Replicas(4, slots=32)
    rng = random.Random(0)
    system = words(rng, 200)
    for _ in range(40):
        server.ask(system + words(rng, 20))
    loads = [len(client.choices) for client in server.clients]
    assert max(loads) - min(loads) <= 1


def test_a_prompt_leaves_its_prefix_for_a_much_idler_replica_and_its_choices_stay_together():
    server = Replicas(2, slots=32)
    prompt = words(random.Random(0), 100)
    home = server.replica_of(server.ask(prompt, n=4))
    assert server.replica_of(server.ask(prompt, n=12)) == home
    assert len(server.clients[home].choices) == 16
    assert server.replica_of(server.ask(prompt)) == 1 - home


def test_requests_start_in_order_on_whichever_replica_has_room():
    server = Replicas(2, slots=2)
    first = [server.ask([at], max_tokens=300 if at % 2 else 10) for at in range(4)]
    assert [server.replica_of(reply) for reply in first] == [0, 1, 0, 1]
    queued = [server.ask([at], max_tokens=10) for at in range(4, 14)]
    server.tick(3)
    assert (server.total("vllm:num_requests_running"), server.total("vllm:num_requests_waiting")) == (4, 10)
    while not all(map(is_whole, queued)):
        server.tick()
        started = [bool(reply.choices[0].tokens) for reply in queued]
        assert started == sorted(started, reverse=True)
    assert not first[1].choices[0].finish_reason


def test_requests_that_wait_for_pages_go_to_a_replica_as_soon_as_it_rejoins():
    server = Replicas(2, slots=8, pages=30, restart_ticks=20)
    server.crash(1, KILLED)
    rng = random.Random(0)
    replies = [server.ask(words(rng, 250), max_tokens=100) for _ in range(2)]
    server.tick(19)
    assert [bool(reply.choices[0].tokens) for reply in replies] == [True, False]
    assert server.run_until(lambda: replies[1].choices[0].tokens) < 10 and server.replica_of(replies[1]) == 1
    server.finish()
    assert all(map(is_whole, replies))


@pytest.mark.parametrize(("num_prompts", "n"), [(100, 1), (2, 50), (20, 5)])
def test_a_small_request_waits_behind_a_large_one_no_longer_than_on_one_engine(num_prompts, n):
    def wait_on(count):
        server = Replicas(count)
        server.ask(*([at] * 3 for at in range(num_prompts)), n=n, max_tokens=20)
        server.tick(10)
        [choice] = server.ask([500]).choices
        return server.run_until(lambda: choice.tokens)

    assert wait_on(2) <= wait_on(1) + 1 < 20  # A free slot is heard of one step after the engine has it.


def hashes(tokens, **fields):
    return hash_chunks(EngineRequest(0, tokens, [], 1, frozenset(), SamplingOptions(), **fields))


def test_a_long_prefix_is_matched_closely_with_few_entries_and_only_under_its_salt_and_adapter():
    tokens = words(random.Random(0), 128_000)
    known = PrefixMap()
    known.add(hashes(tokens))
    assert len(hashes(tokens)) < 400
    for shared in (16, 1008, 100_000):
        assert 0.98 * shared <= known.match(hashes(tokens[:shared] + [0] * 2000)).num_tokens <= shared
    for other in ({"cache_salt": "a"}, {"lora_key": "a"}):
        assert known.match(hashes(tokens, **other)).num_tokens == 0


def test_a_full_map_forgets_the_ends_of_its_oldest_prompts(monkeypatch):
    monkeypatch.setattr(prefix_map, "MAX_CHUNKS", 6)
    known = PrefixMap()
    old, new = hashes([1] * 64), hashes([2] * 64)
    known.add(old)
    known.add(new)
    assert [known.match(each).num_tokens for each in (old, new)] == [32, 64]


def test_urgent_requests_pass_the_queue_and_preempt_on_every_replica():
    rng = random.Random(0)
    server = Replicas(2, policy="priority")
    batch = [server.ask(words(rng, 20), max_tokens=100, priority=1) for _ in range(20)]
    server.tick(10)
    urgent = [server.ask(words(rng, 20), max_tokens=30) for _ in range(6)]
    assert server.run_until(lambda: all(reply.choices[0].tokens for reply in urgent)) <= 5
    assert sorted(map(server.replica_of, urgent)) == [0, 0, 0, 1, 1, 1]
    server.finish()
    assert all(map(is_whole, batch + urgent))
