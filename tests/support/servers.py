"""Real `jaxserve` processes on loopback, and the means to watch them."""

import collections
import contextlib
import functools
import http.client
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time

import grpc
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from jaxserve import Client
from jaxserve.supervisor.multihost.ports import reserve_port
from tests.support.checkpoints import CHECKPOINTS

# Few buckets, and the same ones in every test, so that engines find each other's programs in the cache.
SMALL = {"device": "cpu", "dtype": "float32", "max_num_seqs": 8, "max_num_batched_tokens": 16}
JAXSERVE = [sys.executable, "-m", "jaxserve"]
_reservations = []  # They last as long as the tests' process.

# Makes each step of the engine take a while, so that a test can act in mid-stream.
SLOW_STEPS = """
    import time
    from jaxserve.engine.core import EngineCore
    step = EngineCore.step
    EngineCore.step = lambda self: (time.sleep(0.02), step(self))[1]
"""


def until(condition, seconds=120):
    """Waits for something that must happen. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def environment(changes):
    """This process's variables with these changes. A value of None removes one."""
    return {name: value for name, value in (os.environ | (changes or {})).items() if value is not None}


def jaxserve(*arguments, env=None, **options):
    command = [*JAXSERVE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment(env), **options)


def as_stranger():
    """The words that run a command as a user with no passwd entry, who owns our files but has none of root's powers."""
    prefix = ["unshare", "--user", "--map-user=54321", "--map-group=54321"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, and user namespaces")
    return prefix


@contextlib.contextmanager
def read_only(folder):
    """For a command that runs `as_stranger`."""
    subprocess.run(["chmod", "-R", "a-w", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["chmod", "-R", "u+w", folder], check=True)


def reserved_port():
    """A port that refuses connections, and that the kernel gives only to a server that asks for it by its number."""
    _reservations.append(reserve_port("127.0.0.1"))
    return _reservations[-1].getsockname()[1]


def in_engine(folder, code, server_code="pass"):
    """The environment in which an engine first runs `code`, and the command that starts it runs `server_code`."""
    folder.mkdir(parents=True, exist_ok=True)
    engine, server = (textwrap.indent(textwrap.dedent(each), "    ") for each in (code, server_code))
    (folder / "sitecustomize.py").write_text(
        f"import sys\nif 'jaxserve.engine' in sys.orig_argv:\n{engine}\nelif 'jaxserve' in sys.orig_argv:\n{server}"
    )
    return {"PYTHONPATH": str(folder)}


class Server:
    def __init__(
        self, folder, model, *flags, engine_code="pass", server_code="", env=None, small=True, prefix=(), cwd=None
    ):
        folder.mkdir()
        self._log, self.termination_log = folder / "log", folder / "termination-log"
        self.termination_log.touch()
        server_code = textwrap.dedent(server_code) + (
            f"\nfrom jaxserve.supervisor.crash import report\nreport.TERMINATION_LOG = {str(self.termination_log)!r}"
        )
        model = CHECKPOINTS / model if (CHECKPOINTS / model).exists() else model
        defaults = [f"--{name}={value}" for name, value in SMALL.items()] if small else ["--device=cpu"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, *JAXSERVE, "serve", str(model), "--port=0", "--grpc-port=0", *defaults, *map(str, flags)],
                env=environment(env) | in_engine(folder, engine_code, server_code),
                cwd=cwd,
                stdout=log,
                stderr=log,
            )
        self.client = None

    @property
    def log(self):
        return self._log.read_text()

    def ready(self):
        until(lambda: "Ready." in self.log or self.process.poll() is not None, 500)
        assert "Ready." in self.log, self.log
        self.address, self.http_address = re.search(r"gRPC on (\S+), HTTP on (\S+)", self.log).groups()
        self.client = Client(self.address)
        return self

    def following(self):
        """For a host other than rank 0, once its port is open."""
        self.http_address = until(lambda: re.search(r"/live on (\S+)", self.log))[1]
        return self

    def error(self):
        """Its exit status and its last two lines."""
        return self.process.wait(120), *self.log.splitlines()[-2:]

    @property
    def engine_pid(self):
        """Of the last engine to become ready."""
        return int(re.findall(r"engine ready \(pid (\d+)", self.log)[-1])

    def children(self):
        listed = subprocess.run(["ps", "-o", "pid=", "--ppid", str(self.process.pid)], capture_output=True, text=True)
        return [*map(int, listed.stdout.split())]

    def grpc_health(self):
        with grpc.insecure_channel(self.address) as channel:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), wait_for_ready=True)
        return answer.ServingStatus.Name(answer.status)

    @functools.cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"http://{self.http_address}/v1", api_key="none", max_retries=0)

    def http(self, method, route, body=None, headers=()):
        """The status, headers and body, with no library's help."""
        with contextlib.closing(http.client.HTTPConnection(self.http_address)) as connection:
            connection.request(method, route, json.dumps(body) if isinstance(body, dict) else body, dict(headers))
            reply = connection.getresponse()
            return reply.status, reply.headers, reply.read()

    def get(self, route):
        status, _, body = self.http("GET", route)
        return status, json.loads(body)

    def samples(self):
        families = text_string_to_metric_families(self.http("GET", "/metrics")[2].decode())
        return [sample for family in families for sample in family.samples]

    def metrics(self):
        """Each name's sum over its labels."""
        totals = collections.Counter()
        for sample in self.samples():
            totals[sample.name] += sample.value
        return totals

    def close(self):
        if self.client:
            self.client.close()
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
