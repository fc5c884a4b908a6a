"""Child processes that cannot be started, are stopped or are killed, and checkpoints that change under a server."""

import asyncio
import errno
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxserve import Client, UnavailableError
from jaxserve.frontend.inputs import grammar_compiler
from jaxserve.grammars.spec import GrammarPart, GrammarSpec
from jaxserve.supervisor import children
from jaxserve.supervisor.process import EngineProcess
from jaxserve_client.errors import InternalError
from jaxserve_kernels.native import library
from tests.support.checkpoints import copy, edit_json, edit_tensors, expected
from tests.support.grammars import opened
from tests.support.servers import SLOW_STEPS, Server, alive, until
from tests.support.spawns import REFUSES

CASE = expected("llama3-tiny")["cases"][0]

# The next engine to load a weight removes the file `stop`, and stops itself.
STOPS = f"""{SLOW_STEPS}
    import os, pathlib, signal
    from jaxserve.checkpoint.loader import WeightLoader
    def place(*arguments, real=WeightLoader.place, stop=pathlib.Path(__file__).with_name("stop")):
        if stop.exists():
            stop.unlink()
            os.kill(os.getpid(), signal.SIGSTOP)
        return real(*arguments)
    WeightLoader.place = place
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its checkpoint has more files than one message can pass, and is removed once it serves."""
    folder = tmp_path_factory.mktemp("children")
    model = copy("llama3-tiny", folder)
    shards = {path.name: path.name for path in model.glob("*.safetensors")}
    for number in range(300):
        shards[f"{number}.inv_freq"] = f"extra-{number}.safetensors"
        save_file({f"{number}.inv_freq": np.ones(1, np.float32)}, model / f"extra-{number}.safetensors")
    edit_json(model / "model.safetensors.index.json", {"weight_map": shards})
    with Server(folder / "server", model, engine_code=STOPS, server_code=REFUSES) as started:
        started.folder = folder / "server"
        started.ready()
        shutil.rmtree(model)
        yield started


def standby_of(server, but=None):
    others = until(lambda: set(server.children()) - {server.engine_pid, but})
    return others.pop()


def finishes_across_a_crash(server):
    """Returns how many engines crashed."""
    before = server.metrics()
    stream = server.client.stream(CASE["prompt"], temperature=0, max_tokens=100, ignore_eos=True)
    tokens = list(next(stream).token_ids)
    os.kill(server.engine_pid, signal.SIGKILL)
    tokens += [token for chunk in stream for token in chunk.token_ids]
    assert (len(tokens), tokens[:24]) == (100, CASE["token_ids"])
    return (server.metrics() - before)["jaxserve:engine_deaths_total"]


def test_a_stream_outlives_its_engine_though_the_checkpoint_is_gone(server):
    standby_of(server)
    assert finishes_across_a_crash(server) == 1


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_standby_is_replaced_while_the_engine_serves_though_a_spawn_fails(server, fault):
    standby = standby_of(server)
    engine = server.engine_pid
    (server.folder / "refusals").write_bytes(b"x")
    os.kill(standby, fault)
    assert alive(standby_of(server, but=standby)) and not alive(standby) and server.engine_pid == engine
    assert (server.folder / "refusals").read_bytes() == b""


def test_a_recovery_does_not_wait_for_a_stopped_standby(server):
    standby = standby_of(server)
    os.kill(standby, signal.SIGSTOP)
    assert finishes_across_a_crash(server) == 1 and not alive(standby)


@pytest.mark.slow
def test_an_engine_that_is_stopped_while_it_loads_is_replaced(server):
    (server.folder / "stop").touch()
    assert finishes_across_a_crash(server) == 2
    assert "while loading weights, the engine made no progress: something outside jaxserve stopped it" in server.log


@pytest.mark.slow
def test_a_recovery_outlasts_failed_spawns_with_one_line_of_log(server):
    standby = standby_of(server)
    logged = len(server.log)
    (server.folder / "refusals").write_bytes(b"x" * 6)
    os.kill(standby, signal.SIGKILL)
    until(lambda: not alive(standby))
    assert finishes_across_a_crash(server) == 1
    assert server.log[logged:].count("an engine could not be started") == 1 and "Traceback" not in server.log


@pytest.mark.slow
def test_weights_that_are_overwritten_in_place_end_the_server_at_the_next_crash(serve, tmp_path):
    model = copy("qwen2-tiny", tmp_path)
    other = shutil.copy(model / "model.safetensors", tmp_path / "other")
    edit_tensors(other, lambda tensors: tensors["model.norm.weight"].fill(2))
    server = serve(model, engine_code=SLOW_STEPS).ready()
    with Client(server.address, resume_timeout=0) as client:
        stream = client.stream("a", max_tokens=400, ignore_eos=True)
        next(stream)
        shutil.copyfile(other, model / "model.safetensors")
        os.kill(server.engine_pid, signal.SIGKILL)
        with pytest.raises(UnavailableError):
            list(stream)
    status, problem, _ = server.error()
    assert status == 1 and f"{model / 'model.safetensors'} was overwritten" in problem
    assert server.log.count("starting another engine") == 1


def test_spawns_that_keep_failing_end_in_one_line_and_leak_no_descriptor(monkeypatch):
    attempts = []

    def refuse(*_):
        attempts.append(len(os.listdir("/dev/fd")))
        raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    monkeypatch.setattr(subprocess.Popen, "_execute_child", refuse)
    with pytest.raises(children.SpawnError, match=r"an engine could not be started in 0\.5 s: .*unavailable"):
        asyncio.run(children.spawn_with_backoff("an engine", lambda: EngineProcess.spawn({}), 0.5))
    assert len(attempts) == 4 and attempts[-1] <= attempts[0]


def check_grammar(monkeypatch, faults):
    """Sends each new checker the next of these signals. Returns the verdict, and the checkers' ids."""
    pids = []

    async def spawn(vocabulary, real=grammar_compiler._spawn):
        process = await real(vocabulary)
        if len(pids) < len(faults):
            os.kill(process.pid, faults[len(pids)])
        pids.append(process.pid)
        return process

    async def check():
        checks = grammar_compiler.GrammarCompiler()
        try:
            return await checks.compile(
                GrammarSpec((GrammarPart("regex", "[a-z]+", "regex"),)), opened("llama3-tiny").vocabulary
            )
        finally:
            await checks.close()

    with monkeypatch.context() as patch:
        patch.setattr(grammar_compiler, "_spawn", spawn)
        return asyncio.run(check()), pids


def test_a_grammar_is_checked_again_if_its_checker_is_stopped_or_killed(monkeypatch):
    undisturbed, _ = check_grammar(monkeypatch, [])
    verdict, pids = check_grammar(monkeypatch, [signal.SIGSTOP, signal.SIGKILL, signal.SIGTERM])
    assert verdict == undisturbed and len(pids) == 4 and not any(map(alive, pids))


def test_checkers_that_never_answer_miss_their_deadline(monkeypatch):
    monkeypatch.setattr(children, "is_stopped", lambda _: False)  # As for one in a frozen cgroup.
    monkeypatch.setattr(grammar_compiler, "DEADLINE_SECONDS", 0.2)
    with pytest.raises(InternalError, match="4 grammar compilers in a row were lost"):
        check_grammar(monkeypatch, [signal.SIGSTOP] * 4)


def test_a_compiler_that_never_ends_is_killed_with_its_children(monkeypatch, tmp_path):
    compiler = tmp_path / "compiler"
    compiler.write_text(f"#!/bin/sh\nsleep 600 &\necho $! > {tmp_path / 'pid'}\nwait\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setattr(library, "BUILD_SECONDS", 2)
    with pytest.raises(library.NativeUnavailable, match="did not build it in 2 s"):
        library.build(tmp_path)
    until(lambda: not alive(int((tmp_path / "pid").read_text())))
