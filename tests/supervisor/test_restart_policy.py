"""What follows a crash: the backoff, safe mode, and giving up."""

import pytest

from jaxserve.supervisor.restart_policy import RestartPolicy


def test_crashes_in_a_row_back_off_and_then_end_but_tokens_or_a_long_uptime_start_the_count_again():
    policy, backoffs = RestartPolicy(gpu=False), []
    for made_tokens, uptime in [(False, 1)] * 4 + [(True, 1), (False, 1), (False, 61)] + [(False, 1)] * 5:
        policy.on_crash(0, engine_at_fault=True, made_tokens=made_tokens, uptime=uptime)
        backoffs.append(policy.backoff)
    assert backoffs == [0, 0, 1, 2, 0, 0, 0, 0, 1, 2, 4, None] and not policy.safe_mode


@pytest.mark.parametrize(
    ("times", "crash", "safe"),
    [([0, 200], True, False), ([0, 200, 500], True, True), ([0, 400, 800], True, False), ([0, 1, 2], False, False)],
)
def test_a_gpu_engine_that_crashes_again_and_again_brings_safe_mode_unless_a_request_did_it(times, crash, safe):
    policy = RestartPolicy(gpu=True)
    for now in times:
        policy.on_crash(now, engine_at_fault=crash, made_tokens=True, uptime=1)
    assert policy.safe_mode == safe
    policy.on_request_blamed(2)
    assert not policy.safe_mode


def test_a_run_of_killers_gets_no_replica_left_out_or_into_safe_mode_while_others_serve():
    policy = RestartPolicy(gpu=True, has_peers=True)
    for _ in range(10):
        policy.on_crash(0, engine_at_fault=True, made_tokens=True, uptime=1)
        policy.on_request_blamed_elsewhere()
    for _ in range(10):
        for _ in range(3):
            policy.on_crash(0, engine_at_fault=True, made_tokens=False, uptime=1)
        policy.on_request_blamed(3)
        assert policy.backoff == 0 and not policy.safe_mode


def test_a_replica_on_which_every_request_is_blamed_is_given_up_although_others_serve():
    policy = RestartPolicy(gpu=True, has_peers=True)
    backoffs = []
    for _ in range(12):
        for _ in range(3):
            policy.on_crash(0, engine_at_fault=True, made_tokens=False, uptime=1)
        policy.on_request_blamed(3)
        backoffs.append(policy.backoff)
    assert backoffs[-1] is None


def test_a_server_on_which_every_request_is_blamed_ends():
    policy, blamed = RestartPolicy(gpu=False), 0
    while policy.crashes_in_a_row == 0 or policy.backoff is not None:
        for _ in range(4):
            policy.on_crash(0, engine_at_fault=True, made_tokens=False, uptime=1)
        policy.on_request_blamed(4)
        blamed += 1
        assert blamed < 10
    assert blamed > 3
