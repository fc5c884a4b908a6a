"""Real signals and real deaths. Faults are put into the engine from here, by a `sitecustomize`."""

import os
import signal
import socket

import grpc
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from jaxserve import Client, UnavailableError
from tests.support.checkpoints import expected
from tests.support.servers import SLOW_STEPS, alive, until

CASE = expected("llama3-tiny")["cases"][0]

RAISES_ON_SIGNAL = f"""{SLOW_STEPS}
    import signal
    def fail(*_): raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")
    signal.signal(signal.SIGUSR1, fail)
"""


def begun(server, count, **asked):
    streams = [server.client.stream(CASE["prompt"], temperature=0, ignore_eos=True, **asked) for _ in range(count)]
    return streams, [next(stream).token_ids for stream in streams]


def grpc_health(address):
    with grpc.insecure_channel(address) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), wait_for_ready=True)
    return answer.ServingStatus.Name(answer.status)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (signal.SIGKILL, "killed by SIGKILL"),
        (signal.SIGABRT, "killed by SIGABRT"),
        (signal.SIGUSR1, "status 1: RuntimeError: CUDA_ERROR_ILLEGAL_ADDRESS"),
        (signal.SIGSTOP, "no step in 3 s"),
    ],
    ids=["killed", "aborts", "raises", "hangs"],
)
def test_when_the_engine_is_lost_every_stream_and_the_exit_say_why(serve, fault, words):
    server = serve("llama3-tiny", "--step-timeout=3", engine_code=RAISES_ON_SIGNAL).ready()
    streams, _ = begun(server, 4)
    events = server.openai.completions.create(
        model="", prompt="a", max_tokens=400, stream=True, extra_body={"ignore_eos": True}
    )
    os.kill(server.engine_pid, fault)
    for stream in streams:
        with pytest.raises(UnavailableError, match=words):
            list(stream)
    with pytest.raises(openai.APIError, match=words):
        list(events)
    assert server.process.wait(60) == 1
    assert words in server.log.splitlines()[-2]
    assert not alive(server.engine_pid)


def test_sigterm_lets_open_streams_finish_and_takes_no_new_one(serve):
    server = serve("llama3-tiny", engine_code=SLOW_STEPS).ready()
    streams, tokens = begun(server, 2, max_tokens=150)
    server.process.terminate()
    until(lambda: server.get("/health") == (503, {"state": "draining"}))
    assert server.get("/live")[0] == 200 and grpc_health(server.address) == "NOT_SERVING"
    with pytest.raises(UnavailableError, match="draining"):
        server.client.generate("a")
    for stream, first in zip(streams, tokens, strict=True):
        whole = first + [token for chunk in stream for token in chunk.token_ids]
        assert (len(whole), whole[:24]) == (150, CASE["token_ids"])
    assert server.process.wait(60) == 0 and not alive(server.engine_pid)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_or_the_end_of_the_drain_ends_streams_with_an_error(serve, stop):
    server = serve(
        "llama3-tiny", f"--shutdown-timeout={0.1 if stop == signal.SIGTERM else 99}", engine_code=SLOW_STEPS
    ).ready()
    [stream], _ = begun(server, 1)
    server.process.send_signal(stop)
    with pytest.raises(UnavailableError, match="shut down"):
        list(stream)
    assert server.process.wait(60) == 0 and not alive(server.engine_pid) and "Traceback" not in server.log


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_starting_server_says_so_and_leaves_no_engine_however_it_ends(serve, tmp_path, stop):
    stuck = f"""
        import os, pathlib, time
        from jaxserve.checkpoint import loader
        note = pathlib.Path({str(tmp_path / "pid")!r})
        loader.place = lambda *_: (note.write_text(str(os.getpid())), time.sleep(600))
    """
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        http, port = one.getsockname()[1], two.getsockname()[1]
    server = serve("llama3-tiny", f"--port={http}", f"--grpc-port={port}", engine_code=stuck)
    server.http_address = f"127.0.0.1:{http}"
    pid = int(until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    assert [server.get(route) for route in ("/health", "/live")] == [
        (503, {"state": "starting"}),
        (200, {"state": "starting"}),
    ]
    assert server.get("/v1/models")[0] == 503 and grpc_health(f"127.0.0.1:{port}") == "NOT_SERVING"
    with Client(f"127.0.0.1:{port}") as client, pytest.raises(UnavailableError, match="starting"):
        client.generate("a")
    server.process.send_signal(stop)
    until(lambda: not alive(pid))


def test_an_engine_that_dies_while_starting_is_reported_with_its_stage(serve):
    dies = "import os\nfrom jaxserve.checkpoint import loader\nloader.place = lambda *_: os.abort()"
    server = serve("llama3-tiny", engine_code=dies)
    assert server.process.wait(120) == 1
    assert "error: while loading weights, the engine was killed by SIGABRT" in server.log


KERNEL_ABORTS = """
    import os
    from jaxserve.engine import kernel_choice, startup
    choose = startup.choose_attention
    startup.choose_attention = lambda asked, shapes, windows, _, *rest: choose(asked, shapes, windows, 9, *rest)
    kernel_choice.backends.obstacle = lambda *_: None
    kernel_choice._fault = lambda *_, **__: os.abort()
"""


# After a CUDA fault, every later call in that process fails too.
KERNEL_SPOILS_THE_DEVICE = f"""{KERNEL_ABORTS}
    def spoil(*_, **__):
        startup.loader.place = None
        return "it raised CUDA_ERROR_ILLEGAL_ADDRESS"
    kernel_choice._fault = spoil
"""


@pytest.mark.parametrize(
    ("code", "cause"),
    [(KERNEL_ABORTS, "the engine was killed by SIGABRT"), (KERNEL_SPOILS_THE_DEVICE, "it raised CUDA")],
    ids=["kills", "spoils"],
)
def test_a_kernel_that_ruins_the_engine_is_set_aside_and_xla_serves(serve, code, cause):
    server = serve("llama3-tiny", engine_code=code).ready()
    assert f"FAILED ITS CHECK and is set aside: {cause}" in server.log
    assert server.metrics()["jaxserve:kernels_set_aside"] == 1
    assert server.client.model_info().attention_backend == "xla"
    assert server.client.generate(CASE["prompt"], temperature=0, max_tokens=24).token_ids == CASE["token_ids"]


def test_a_named_kernel_that_kills_the_engine_is_never_replaced(serve):
    server = serve("llama3-tiny", "--attention-backend=pallas", engine_code=KERNEL_ABORTS)
    assert server.process.wait(120) == 2
    assert "error: --attention-backend pallas cannot serve: the engine was killed by SIGABRT" in server.log


def test_a_second_start_takes_every_program_from_the_disk(serve, tmp_path):
    env = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "JAX_EXPLAIN_CACHE_MISSES": "1"}
    logs = [serve("qwen2-tiny", "--max-num-batched-tokens=2", env=env).ready().log for _ in range(2)]
    assert ["PERSISTENT COMPILATION CACHE MISS" in log for log in logs] == [True, False]
