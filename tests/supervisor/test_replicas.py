"""A server of two replicas, with real signals and real crashes. Faults are put in by a `sitecustomize`."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxserve import LLM, Client, InternalError, UnavailableError
from jaxserve_client.replies import join
from tests.support.checkpoints import CHECKPOINTS, expected
from tests.support.servers import SLOW_STEPS, SMALL, Server, alive, until

pytestmark = pytest.mark.slow

CASES = expected("llama3-tiny")["cases"]
LENGTH = 100

# Files in the server's folder steer these. With `hold`, a new engine waits before it is ready. With `dead-N`, replica
# N cannot open its devices. With `hang-N`, its steps wait. A request with the salt "poison" aborts its first step.
FAULTS = f"""{SLOW_STEPS}
    import os, pathlib
    from jaxserve.engine import startup
    from jaxserve.engine.devices import open as devices
    from jaxserve.engine.runner.pipeline import Pipeline
    from jaxserve.errors import StartupError
    here = pathlib.Path(__file__).parent
    def wait_while(name):
        while (here / name).exists(): time.sleep(0.02)
    def start_engine(start, *others, real=startup.start_engine):
        global replica
        replica = start.replica
        return real(start, *others)
    def open_devices(platform, real=devices.open_devices):
        if (here / f"dead-{{replica}}").exists(): raise StartupError("the GPU has fallen off the bus", "repair it")
        return real(platform)
    def launch(self, step, real=Pipeline.launch):
        wait_while(f"hang-{{replica}}")
        if any(each.request.cache_salt == "poison" for each in step.new_requests): os.abort()
        real(self, step)
    startup.start_engine, devices.open_devices, Pipeline.launch = start_engine, open_devices, launch
    startup.warm_up = lambda *_, **__: wait_while("hold")
"""
QUICK = """
    from jaxserve.supervisor import restart_policy, standby
    standby.STANDBY_DELAY_SECONDS = 0
    restart_policy.BACKOFF_SECONDS = (0, 0)
    restart_policy.FIRST_RETRY_SECONDS = restart_policy.MAX_RETRY_SECONDS = 0.5
"""


@pytest.fixture(scope="module")
def shared_pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas") / "server"
    with Server(folder, "llama3-tiny", "-dp", 2, "--step-timeout=30", engine_code=FAULTS, server_code=QUICK) as server:
        server.folder = folder
        yield server.ready()


@pytest.fixture
def pair(shared_pair):
    """The server with both replicas ready. Whatever a test has done to them, they must rejoin by themselves."""
    yield shared_pair
    for fault in ("hold", "dead-0", "hang-0"):
        (shared_pair.folder / fault).unlink(missing_ok=True)
    until(lambda: shared_pair.by_replica("jaxserve:replica_ready") == [1, 1])
    assert "Traceback" not in shared_pair.log


def sampling_of(index):
    options = {"temperature": 1.2, "seed": index} if index % 2 else {"temperature": 0}
    return options | {"max_tokens": LENGTH, "ignore_eos": True}


@pytest.fixture(scope="module")
def undisturbed(shared_pair):
    def generate(index):
        return shared_pair.client.generate(CASES[0]["prompt"], **sampling_of(index)).token_ids

    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(generate, range(4)))
    assert replies[0][:24] == CASES[0]["token_ids"]
    return replies


def open_streams(server):
    """Starts streams on both replicas, and returns the function that reads them to their ends."""
    salts = [os.urandom(4).hex() for _ in range(4)]  # With no prefix in common, they are spread evenly.
    streams = [server.client.stream(CASES[0]["prompt"], cache_salt=salts[at], **sampling_of(at)) for at in range(4)]
    replies = [list(next(stream).token_ids) for stream in streams]
    for reply, stream in zip(replies, streams, strict=True):
        while len(reply) < 5:
            reply += next(stream).token_ids
    assert server.by_replica("vllm:num_requests_running") == [2, 2]

    def finish():
        for reply, stream in zip(replies, streams, strict=True):
            reply += [token for chunk in stream for token in chunk.token_ids]
        return replies

    return finish


def test_both_replicas_serve_behind_one_port_each_with_its_label_and_its_cores(pair, undisturbed):
    assert open_streams(pair)() == undisturbed
    assert pair.client.model_info().data_parallel_size == 2
    without_label = {each.name for each in pair.samples() if "vllm:" in each.name and "engine" not in each.labels}
    assert without_label == {"vllm:lora_requests_info"}
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) > 1:
        assert os.sched_getaffinity(pair.replica_pid(0)).isdisjoint(os.sched_getaffinity(pair.replica_pid(1)))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP, signal.SIGABRT], ids=["killed", "stopped", "aborts"])
def test_streams_finish_on_the_other_replica_while_theirs_is_away(pair, undisturbed, fault):
    before, old = pair.metrics(), pair.replica_pid(0)
    finish = open_streams(pair)
    (pair.folder / "hold").touch()
    os.kill(old, fault)
    until(lambda: pair.by_replica("jaxserve:replica_ready") == [0, 1])
    assert pair.get("/ready") == (200, {"state": "ready"}) and pair.grpc_health() == "SERVING"
    assert finish() == undisturbed and not alive(old)
    counted = pair.metrics() - before
    assert (counted["jaxserve:engine_deaths_total"], counted["jaxserve:requests_moved_total"]) == (1, 2)
    assert counted["vllm:generation_tokens_total"] == 4 * LENGTH and "--step-timeout" not in pair.log


def test_streams_leave_a_hung_replica_which_serves_again_if_it_wakes(pair, undisturbed):
    before, old = pair.metrics(), pair.replica_pid(0)
    finish = open_streams(pair)
    (pair.folder / "hang-0").touch()
    assert finish() == undisturbed
    (pair.folder / "hang-0").unlink()
    until(lambda: "replica 0: the engine has answered" in pair.log)
    assert open_streams(pair)() == undisturbed and pair.replica_pid(0) == old
    assert (pair.metrics() - before)["jaxserve:engine_deaths_total"] == 0


def test_a_replica_whose_gpu_stays_dead_is_left_out_until_it_is_repaired(pair, undisturbed):
    finish = open_streams(pair)
    (pair.folder / "dead-0").touch()
    os.kill(pair.replica_pid(0), signal.SIGKILL)
    until(lambda: pair.by_replica("jaxserve:replica_left_out") == [1, 0])
    assert "ERROR replica 0: LEFT OUT, so 1 of 2 replicas remain" in pair.log
    assert finish() == undisturbed and pair.get("/ready")[0] == 200
    (pair.folder / "dead-0").unlink()
    until(lambda: pair.by_replica("jaxserve:replica_left_out") == [0, 0])
    assert open_streams(pair)() == undisturbed


def test_a_killer_request_crashes_one_replica_only_and_nothing_when_it_is_sent_again(pair, undisturbed):
    before = pair.by_replica("jaxserve:engine_deaths_total")
    finish = open_streams(pair)
    for message in ("killed 3 engines", "is not run"):
        with pytest.raises(InternalError, match=message):
            pair.client.generate("a", cache_salt="poison")
    after = pair.by_replica("jaxserve:engine_deaths_total")
    assert sorted(now - then for now, then in zip(after, before, strict=True)) == [0, 3]
    assert finish() == undisturbed


def test_a_server_starts_without_a_dead_replica_and_ends_when_none_is_left(serve):
    server = serve("llama3-tiny", "-dp", 2, engine_code=FAULTS, server_code=QUICK)
    folder = server.termination_log.parent
    (folder / "dead-0").touch()
    assert server.ready().by_replica("jaxserve:replica_left_out") == [1, 0]
    assert "replica 0: LEFT OUT, so 1 of 2 replicas remain: the GPU has fallen off the bus" in server.log
    with Client(server.address, resume_timeout=0) as client:
        stream = client.stream(CASES[0]["prompt"], max_tokens=400, ignore_eos=True)
        next(stream)
        (folder / "dead-1").touch()
        os.kill(server.replica_pid(1), signal.SIGKILL)
        with pytest.raises(UnavailableError, match="the server has failed"):
            list(stream)
    status, problem, _ = server.error()
    assert status == 1 and "gave up" in problem


def test_a_request_takes_its_adapter_grammar_and_choices_to_another_replica_even_in_a_drain(serve):
    adapter = f"--lora-modules=qv={CHECKPOINTS / 'mistral-tiny-lora-qv'}"
    server = serve("mistral-tiny", "-dp", 2, "--enable-lora", adapter, engine_code=FAULTS).ready()
    prompt = list(range(10, 50))
    options = {"model": "qv", "n": 2, "seed": 1, "max_tokens": LENGTH, "logprobs": 0, "prompt_logprobs": 0}
    options["structured_outputs"] = {"regex": "[a-m]{900}"}
    undisturbed = server.client.generate(prompt, **options)
    stream = server.client.stream(prompt, **options)
    chunks = [next(stream) for _ in range(6)]
    assert server.by_replica("vllm:generation_tokens_total")[1] == 0
    server.process.terminate()
    until(lambda: server.get("/ready") == (503, {"state": "draining"}))
    (server.termination_log.parent / "hold").touch()
    os.kill(server.replica_pid(0), signal.SIGKILL)
    for moved, whole in zip(join([*chunks, *stream]).choices, undisturbed.choices, strict=True):
        assert moved.token_ids == whole.token_ids and len(moved.logprobs) == LENGTH
        assert len(moved.prompt_logprobs) == len(prompt)
    assert server.process.wait() == 0 and "replica 0: while serving, the engine was killed" in server.log


def test_a_mistake_in_the_settings_fails_the_start_after_one_engine(serve):
    server = serve("llama3-tiny", "-dp", 2, "--num-gpu-blocks-override=1", "--max-model-len=256")
    assert server.error()[0] == 2 and "replica 1:" not in server.log


def test_an_embedded_model_has_replicas_too_and_leaves_no_engine():
    with LLM(CHECKPOINTS / "llama3-tiny", data_parallel_size=2, **SMALL) as llm:
        for case in CASES[:2]:
            assert llm.generate(case["prompt"], temperature=0, max_tokens=24).token_ids == case["token_ids"]
        frontend = llm._inner._frontend
        assert [engine.generated_tokens for engine in frontend.metrics.engines] == [24, 24]
        pids = [supervisor._engine.pid for supervisor in frontend._lifecycle._replicas.supervisors]
    assert not any(map(alive, pids))
