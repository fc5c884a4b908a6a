"""`jaxserve serve` and `jaxserve chat` as processes."""

import json
import shlex
import shutil
import socket
import subprocess

import pytest

from jaxserve.supervisor.environment import has_nvidia_gpu
from tests.support.checkpoints import CHECKPOINTS
from tests.support.servers import jaxserve

TINY = CHECKPOINTS / "llama3-tiny"


def refused(done, words):
    lines = done.stderr.splitlines()
    return (
        done.returncode == 2
        and words in lines[-2]
        and lines[-1].startswith("  try: ")
        and "Traceback" not in done.stderr
    )


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_port_that_another_server_has_is_named_with_its_flag(server, flag):
    port = (server.http_address if flag == "--port" else server.address).split(":")[1]
    done = jaxserve("serve", TINY, "--port=0", "--grpc-port=0", flag, port)
    assert refused(done, f"port {port} ({flag}) is in use") and len(done.stderr.splitlines()) == 2


@pytest.mark.skipif(has_nvidia_gpu(), reason="this machine has a GPU")
def test_a_gpu_that_jax_cannot_use_is_an_error_and_not_a_move_to_the_cpu():
    done = jaxserve("serve", TINY, "--port=0", "--grpc-port=0", "--device=cuda")
    assert refused(done, "the NVIDIA driver cannot be used"), done.stderr


@pytest.mark.slow
def test_a_server_with_no_tokenizer_suggests_a_command_that_works(serve, tmp_path):
    (tmp_path / "bare").mkdir()
    shutil.copy(CHECKPOINTS / "llama3-tiny" / "config.json", tmp_path / "bare")
    server = serve(tmp_path / "bare", "--load-format=dummy").ready()
    command = server.log.partition("try:\n")[2].splitlines()[0]
    reply = subprocess.run(shlex.split(command), capture_output=True, check=True, timeout=60)
    assert json.loads(reply.stdout)["choices"][0]["token_ids"]


@pytest.mark.slow
def test_a_small_pool_shortens_the_context_aloud_whatever_kubernetes_sets(serve):
    server = serve(
        "mistral-tiny", "--dtype=auto", "--num-gpu-blocks-override=4", env={"JAXSERVE_PORT": "tcp://127.0.0.1:1"}
    )
    assert "requests are limited to 64 tokens" in server.ready().log
    assert "the checkpoint is float16, and --dtype auto on a CPU is float32" in server.log
    assert server.client.generate([1] * 10, ignore_eos=True).usage.total_tokens == 64
    with pytest.raises(ValueError, match="maximum context length is 64"):
        server.client.generate([1] * 64)


def test_chat_prints_one_answer_or_holds_a_conversation(server):
    flags, history, answers = ["--server", server.address, "--temperature=0", "--max-tokens=6"], [], []
    for question in ("Hello", "Go on"):
        history.append({"role": "user", "content": question})
        answers.append(server.client.generate(history, temperature=0, max_tokens=6).text)
        history.append({"role": "assistant", "content": answers[-1]})
    assert jaxserve("chat", "Hello", *flags).stdout == answers[0] + "\n"
    done = jaxserve("chat", *flags, input="Hello\n\nGo on\n")
    assert (done.returncode, done.stdout) == (0, "\n".join(answers) + "\n")


def test_chat_at_the_http_port_says_which_port_it_needs(server):
    done = jaxserve("chat", "Hello", "--server", server.http_address)
    assert refused(done, server.http_address) and "--server with the gRPC port" in done.stderr


def test_chat_without_a_server_says_how_to_start_one():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        done = jaxserve("chat", "Hello", "--server", f"127.0.0.1:{unheard.getsockname()[1]}")
    assert refused(done, "nothing listens there") and "jaxserve serve" in done.stderr
