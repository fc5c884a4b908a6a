"""What becomes of streams when replicas crash or stall. The dispatcher and the schedulers are the real ones."""

import random

import pytest

from jaxserve import InternalError
from jaxserve.frontend import killer_requests
from jaxserve.supervisor.crash import signatures
from jaxserve.supervisor.crash.report import EngineCrash
from tests.support.replicas import ABORTED, KILLED, Replicas, is_whole

GPU_FAULT = EngineCrash("serving", "exited with status 1", signatures.HARDWARE)


def busy(count, **options):
    """Returns a server with two long streams on each replica, which have proved themselves."""
    server = Replicas(count, **{"slots": 8} | options)
    replies = [server.ask([at] * 3, max_tokens=300) for at in range(2 * count)]
    server.tick(10)
    return server, replies


def longest_pause(server, replies, until):
    """Returns the most ticks for which one of these streams had no new token."""
    last = dict.fromkeys(replies, (0, server.now))
    longest = 0
    while not until():
        server.tick()
        for reply, (num_tokens, tick) in last.items():
            choice = reply.choices[0]
            if len(choice.tokens) > num_tokens or choice.finish_reason:
                last[reply] = (len(choice.tokens), server.now)
            longest = max(longest, server.now - tick)
    return longest


@pytest.mark.parametrize(("crash", "newcomer_moves"), [(KILLED, True), (GPU_FAULT, True), (ABORTED, False)])
def test_proven_streams_move_before_the_diagnosis_and_new_ones_only_if_no_request_did_it(crash, newcomer_moves):
    server, replies = busy(2)
    newcomer = server.ask([100])
    lost = server.replica_of(newcomer)
    server.dispatcher.on_silent(server.clients[lost])
    assert [server.replica_of(reply) for reply in (*replies, newcomer)] == [1 - lost] * 4 + [lost]
    server.crash(lost, crash)
    assert (server.replica_of(newcomer) != lost) == newcomer_moves
    assert longest_pause(server, replies, lambda: not server.dispatcher.live) <= 3
    assert all(map(is_whole, [*replies, newcomer]))


def test_streams_that_wait_for_a_replica_go_to_whichever_returns_first():
    server, replies = busy(2, restart_ticks=1000)
    server.crash(0, KILLED)
    server.crash(1, KILLED)
    server.start(0)
    assert server.finish() < 400 and all(map(is_whole, replies))


def test_suspects_go_elsewhere_once_their_replica_is_left_out():
    server = Replicas(2, restart_ticks=1000)
    reply = server.ask([1])
    server.crash(0, ABORTED)
    server.dispatcher.on_left_out(server.clients[0])
    assert server.finish() < 20 and is_whole(reply)


def test_a_request_that_leaves_gpus_unusable_costs_two_replicas_and_is_remembered():
    server, replies = busy(4, restart_ticks=1000)
    killer = server.ask([100], cache_salt="poison 0")
    for num_crashes in (1, 2):
        server.tick(5)
        assert sum(server.crashes) == num_crashes
        server.dispatcher.on_left_out(server.clients[server.replica_of(killer)])
    assert "no third is tried" in str(killer.error)
    with pytest.raises(InternalError, match="has killed engines"):
        server.ask([100], cache_salt="poison 0")
    server.finish()
    assert sorted(server.crashes) == [0, 0, 1, 1] and all(map(is_whole, replies))


def test_a_stream_outlives_a_left_out_replica_if_the_one_that_crashed_before_is_back():
    server = Replicas(2, restart_ticks=1000)
    reply = server.ask([1], max_tokens=100)
    for replica in (0, 1):
        server.tick(10)
        server.crash(replica, ABORTED)
    server.start(0)
    server.dispatcher.on_left_out(server.clients[1])
    assert server.finish() < 100 and is_whole(reply)


@pytest.mark.parametrize("is_busy", [True, False])
def test_requests_that_were_sent_to_an_engine_after_it_hung_do_not_wait_for_it(is_busy):
    server, _ = busy(2) if is_busy else (Replicas(2), [])
    early = server.ask([100])
    hung = server.replica_of(early)
    server.now += 100
    late = [server.ask([at]) for at in (101, 102, 103)]
    assert hung in map(server.replica_of, late)
    server.dispatcher.on_silent(server.clients[hung])
    assert server.replica_of(early) == hung and hung not in map(server.replica_of, late)


def test_streams_of_one_prompt_all_leave_a_hung_replica_although_one_of_them_is_new():
    server = Replicas(2, slots=8)
    replies = [server.ask([1], max_tokens=100) for _ in range(4)]
    server.tick(10)
    replies += [server.ask([1], max_tokens=100) for _ in range(2)]
    server.dispatcher.on_silent(server.clients[0])
    replies.append(server.ask([1], max_tokens=100))
    assert [server.replica_of(reply) for reply in replies] == [1] * 7


def test_a_stream_that_is_under_way_does_not_join_a_suspect_with_the_same_prompt():
    server = Replicas(3, restart_ticks=1000)
    stream = server.ask([1], max_tokens=100)
    server.tick(10)
    suspect = server.ask([1], max_tokens=100)
    server.crash(server.replica_of(suspect), ABORTED)
    server.crash(server.replica_of(stream), KILLED)
    assert server.run_until(lambda: is_whole(stream)) < 200 and not suspect.choices[0].tokens


def test_a_request_of_many_prompts_that_all_kill_takes_down_one_replica():
    server, replies = busy(4)
    killer = server.ask(*([100, at] for at in range(12)), cache_salt="poison 0")
    server.finish()
    assert sorted(server.crashes) == [0, 0, 0, 3] and "killed 3 engines" in str(killer.error)
    assert all(map(is_whole, replies))


def test_the_prompts_of_one_request_spread_over_all_replicas_once_one_has_a_token():
    server = Replicas(4)
    reply = server.ask(*([100, at] for at in range(8)))
    server.run_until(lambda: reply.choices[0].tokens)
    assert [len(client.choices) for client in server.clients] == [2] * 4
    server.finish()
    assert is_whole(reply)


@pytest.mark.parametrize("count", [2, 4])
def test_a_killer_takes_down_one_replica_and_pauses_no_other_stream_even_if_it_is_sent_again(count):
    server, replies = busy(count)
    attempts = [server.ask([100], cache_salt="poison 0")]
    server.run_until(lambda: any(server.crashes))
    attempts.append(server.ask([100], cache_salt="poison 0", seed=5))
    replies.append(server.ask([101]))
    assert longest_pause(server, replies, lambda: not server.dispatcher.live) <= 3
    assert sorted(server.crashes) == [0] * (count - 1) + [3] and all(map(is_whole, replies))
    assert "killed 3 engines" in str(attempts[0].error) and "is not run" in str(attempts[1].error)


def test_a_killer_that_had_proved_itself_hits_two_replicas_and_no_more():
    server, replies = busy(4)
    killer = server.ask([100], cache_salt="poison 9")
    server.finish()
    assert sorted(server.crashes) == [0, 0, 1, 3] and "killed 4 engines" in str(killer.error)
    assert all(map(is_whole, replies))


def test_a_stream_moves_from_only_one_crash_that_it_may_have_caused():
    server = Replicas(4)
    reply = server.ask([1], max_tokens=300)
    for _ in range(5):
        server.run_until(lambda: all(replica.engine for replica in server.replicas))
        server.tick(20)
        server.crash(server.replica_of(reply), ABORTED)
    server.finish()
    assert sorted(server.crashes) == [0, 0, 1, 4] and is_whole(reply)


@pytest.mark.parametrize("count", [1, 2])
def test_a_blamed_request_is_refused_until_it_is_forgotten_and_no_other_is(count, monkeypatch):
    server = Replicas(count, restart_ticks=1)
    killer = {"cache_salt": "poison 5", "temperature": 1}
    server.ask([1, 2], **killer)
    server.finish()
    crashes = server.crashes
    with pytest.raises(InternalError, match="has killed engines"):
        server.ask([7], [1, 2], **killer, n=2)
    others = [server.ask([1, 2], **killer, max_tokens=3), server.ask([1, 2], temperature=1)]
    server.finish()
    assert server.crashes == crashes and all(map(is_whole, others))
    assert server.total("jaxserve:killer_requests_refused_total") == 1
    monkeypatch.setattr(killer_requests, "MEMORY_SECONDS", 0)
    assert server.ask([1, 2], **killer).error is None


@pytest.mark.parametrize(
    ("options", "same", "other"),
    [
        ({"logit_bias": {7: 3, 9: 1}}, {"logit_bias": {9: 1, 7: 3}}, {"logit_bias": {7: 3, 9: 2}}),
        ({"stop_token_ids": [1, 9]}, {"stop_token_ids": [9, 1]}, {"stop_token_ids": [1]}),
        ({"min_tokens": 2, "top_k": 5, "logprobs": 1}, {"top_k": 5, "logprobs": 1, "min_tokens": 2}, {"top_k": 5}),
    ],
)
def test_a_killer_is_known_by_its_options_in_any_order(options, same, other):
    server = Replicas(2, restart_ticks=1)
    killer = server.ask([1], cache_salt="poison 0", **options)
    server.finish()
    assert "engines in a row" in str(killer.error)
    with pytest.raises(InternalError, match="has killed engines"):
        server.ask([1], cache_salt="poison 0", **same)
    assert server.ask([1], cache_salt="poison 0", **other).error is None


def test_only_the_latest_killers_are_remembered(monkeypatch):
    monkeypatch.setattr(killer_requests, "MAX_REMEMBERED", 1)
    server = Replicas(1, restart_ticks=1)
    for prompt in ([1], [2]):
        server.ask(prompt, cache_salt="poison 0")
        server.finish()
    server.ask([1], cache_salt="poison 0")
    with pytest.raises(InternalError):
        server.ask([2], cache_salt="poison 0")


@pytest.mark.parametrize("seed", range(40))
def test_no_token_is_lost_or_doubled_whatever_crashes_stalls_and_lags(seed):
    rng = random.Random(seed)
    count = rng.choice([1, 2, 3])
    server = Replicas(count, slots=rng.choice([2, 6]), pages=rng.choice([16, 100]), max_length=200, restart_ticks=40)
    dispatcher = server.dispatcher
    innocent, killers, stalled = [], [], set()

    def resume(index):
        if index in stalled:
            stalled.remove(index)
            dispatcher.on_resumed(server.clients[index])

    for _ in range(1500):
        server.now += 1
        index = rng.randrange(count)
        is_up = server.replicas[index].engine is not None
        event = rng.random()
        if event < 0.03:
            prompts = [[rng.randrange(3)] * rng.randrange(1, 150) for _ in range(rng.choice([1, 1, 4]))]
            innocent.append(server.ask(*prompts, n=rng.choice([1, 1, 3]), max_tokens=rng.randrange(1, 40)))
        elif event < 0.032:
            killers.append(server.ask([9, len(killers)], cache_salt=f"poison {rng.randrange(12)}"))
        elif event < 0.035 and innocent:
            dispatcher.abort(innocent.pop(rng.randrange(len(innocent))))
        elif event < 0.04 and is_up:
            resume(index)
            server.crash(index, KILLED)
        elif event < 0.05 and is_up:  # What it has sent, and what it sends until it reads the aborts, comes late.
            stalled.add(index)
            dispatcher.on_silent(server.clients[index])
        elif event < 0.6:
            if rng.random() < 0.1 or index not in stalled:
                resume(index)
                server.step(index)
        elif index not in stalled:
            server.deliver(index)
    for index in range(count):
        resume(index)
    server.finish()
    server.tick(50)
    assert all(map(is_whole, innocent)) and all("killed" in str(killer.error) for killer in killers)
    assert all(replica.engine.idle for replica in server.replicas)
    assert not any(client.prompts or client.backlog or client.quarantine for client in server.clients)
    assert server.total("vllm:num_requests_waiting") == 0
