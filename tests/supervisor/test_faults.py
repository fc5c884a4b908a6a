"""Starting and stopping, with real signals and real crashes. Faults are put in by a `sitecustomize`."""

import os
import signal

import pytest

from jaxserve import Client, UnavailableError
from tests.support.checkpoints import expected
from tests.support.servers import SLOW_STEPS, alive, reserved_port, until

CASE = expected("llama3-tiny")["cases"][0]


def open_streams(client, count, **options):
    streams = [client.stream(CASE["prompt"], temperature=0, ignore_eos=True, **options) for _ in range(count)]
    return streams, [next(stream).token_ids for stream in streams]


def test_sigterm_lets_open_streams_finish_even_if_the_engine_crashes_and_takes_no_new_one(serve):
    server = serve("llama3-tiny", "--shutdown-timeout=300", engine_code=SLOW_STEPS).ready()
    streams, tokens = open_streams(server.client, 2, max_tokens=150)
    server.process.terminate()
    until(lambda: server.get("/health") == (503, {"state": "draining"}))
    assert server.get("/live")[0] == 200 and server.grpc_health() == "NOT_SERVING"
    with pytest.raises(UnavailableError, match="draining"):
        server.client.generate("a")
    os.kill(server.engine_pid, signal.SIGKILL)
    for stream, first in zip(streams, tokens, strict=True):
        whole = first + [token for chunk in stream for token in chunk.token_ids]
        assert (len(whole), whole[:24]) == (150, CASE["token_ids"])
    assert server.process.wait(60) == 0 and not alive(server.engine_pid) and server.log.count("engine ready") == 2


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_or_the_end_of_the_drain_ends_streams_with_an_error(serve, stop):
    server = serve(
        "llama3-tiny", f"--shutdown-timeout={0.1 if stop == signal.SIGTERM else 99}", engine_code=SLOW_STEPS
    ).ready()
    until(lambda: len(server.children()) == 2)
    engines = server.children()
    with Client(server.address, resume_timeout=0) as client:
        [stream], _ = open_streams(client, 1)
        server.process.send_signal(stop)
        with pytest.raises(UnavailableError, match="shut down"):
            list(stream)
    assert server.process.wait(60) == 0 and not any(map(alive, engines)) and "Traceback" not in server.log


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_starting_server_says_so_and_leaves_no_engine_however_it_ends(serve, tmp_path, stop):
    stuck = f"""
        import os, pathlib, time
        from jaxserve.checkpoint import loader
        note = pathlib.Path({str(tmp_path / "pid")!r})
        loader.WeightLoader.place = lambda *_: (note.write_text(str(os.getpid())), time.sleep(600))
    """
    http, port = reserved_port(), reserved_port()
    server = serve("llama3-tiny", f"--port={http}", f"--grpc-port={port}", engine_code=stuck)
    server.http_address, server.address = f"127.0.0.1:{http}", f"127.0.0.1:{port}"
    pid = int(until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    assert [server.get(route) for route in ("/health", "/live")] == [
        (503, {"state": "starting"}),
        (200, {"state": "starting"}),
    ]
    assert server.get("/v1/models")[0] == 503 and server.grpc_health() == "NOT_SERVING"
    with Client(f"127.0.0.1:{port}") as client, pytest.raises(UnavailableError, match="starting"):
        client.generate("a")
    os.kill(pid, signal.SIGSTOP)  # So that it cannot end by itself.
    server.process.send_signal(stop)
    until(lambda: not alive(pid))


def test_an_engine_that_crashes_while_starting_is_reported_with_its_phase_and_its_last_lines(serve):
    aborts = "import os\nfrom jaxserve.checkpoint.loader import WeightLoader\n"
    aborts += "WeightLoader.place = lambda *_: (print('so long'), os.abort())"
    server = serve("llama3-tiny", engine_code=aborts)
    assert server.process.wait(120) == 1
    problem, fix = server.log.splitlines()[-2:]
    assert problem == "error: while loading weights, the engine was killed by SIGABRT." and "jaxserve doctor" in fix
    for report in (server.log, server.termination_log.read_text()):
        assert "killed by SIGABRT" in report and "| so long" in report


def test_an_engine_that_cannot_import_its_packages_says_so(serve):
    server = serve("llama3-tiny", engine_code="sys.modules['jaxserve_kernels'] = None")
    assert server.process.wait(120) == 1
    assert "could not import a package" in server.log.splitlines()[-2] and "jaxserve_kernels" in server.log


LOSES_A_PEER = """
    from jaxserve.checkpoint.loader import WeightLoader
    from jaxserve.ipc.framing import PeerLost
    def place(*_): raise PeerLost(1)
    WeightLoader.place = place
"""


def test_an_engine_that_loses_another_hosts_engine_says_so(serve):
    status, problem, _ = serve("llama3-tiny", engine_code=LOSES_A_PEER).error()
    assert status == 1 and "the link to another host's engine broke" in problem


WRONG_SUMS = """
    import jax
    jit = jax.jit
    from jaxserve.engine.devices import collectives
    class Lossy:
        device_put = staticmethod(jax.device_put)
        jit = staticmethod(lambda add_up, **options: jit(lambda parts: add_up(parts[1:]), **options))
    collectives.jax = Lossy
"""
ALL_REDUCE_HANGS = f"""{WRONG_SUMS}
    import time
    collectives.DEADLINE, Lossy.jit = 1, lambda *_, **__: time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("code", "how"), [(WRONG_SUMS, "exited with status 1"), (ALL_REDUCE_HANGS, "hung for 1 s")])
def test_a_mesh_whose_all_reduce_is_wrong_or_hangs_never_serves(serve, code, how):
    server = serve("llama3-tiny", "-tp", 2, engine_code=code)
    assert server.process.wait(120) == 1
    assert f"error: while checking the all-reduce, the engine {how}: a collective between" in server.log
    assert "in check_all_reduce" in server.log  # Its traceback, or where it stood.


KERNEL_ABORTS = """
    import os
    from jaxserve.engine import startup
    from jaxserve.engine.devices import backends
    choose = startup.choose_backends
    startup.choose_backends = lambda *given: choose(*given[:3], given[3]._replace(capability=9), *given[4:])
    backends.attention_backends.unsupported_reason = lambda *_, **__: None
    backends.attention_check.disagreement = lambda *_, **__: os.abort()
"""


# After a CUDA fault, every later call in that process fails too.
KERNEL_SPOILS_THE_DEVICE = f"""{KERNEL_ABORTS}
    def spoil(*_, **__):
        startup.WeightLoader.place = None
        return "it raised CUDA_ERROR_ILLEGAL_ADDRESS"
    backends.attention_check.disagreement = spoil
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "cause"),
    [(KERNEL_ABORTS, "the engine was killed by SIGABRT"), (KERNEL_SPOILS_THE_DEVICE, "it raised CUDA")],
    ids=["kills", "spoils"],
)
def test_a_kernel_that_ruins_the_engine_is_disabled_and_xla_serves(serve, code, cause):
    server = serve("llama3-tiny", engine_code=code).ready()
    assert f"FAILED ITS CHECK and is disabled: {cause}" in server.log
    assert server.metrics()["jaxserve:kernels_set_aside"] == 1
    assert server.client.model_info().attention_backend == "xla"
    assert server.client.generate(CASE["prompt"], temperature=0, max_tokens=24).token_ids == CASE["token_ids"]


@pytest.mark.slow
def test_a_named_kernel_that_kills_the_engine_is_never_replaced(serve):
    server = serve("llama3-tiny", "--attention-backend=pallas", engine_code=KERNEL_ABORTS)
    assert server.process.wait(120) == 2
    assert "error: --attention-backend pallas cannot serve: the engine was killed by SIGABRT" in server.log
