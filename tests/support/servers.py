"""Real `jaxserve` processes on loopback, and helpers that watch them."""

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
from server_process import ServerProcess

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
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def environment(changes):
    """Returns this process's variables with these changes. A value of None removes one."""
    return {name: value for name, value in (os.environ | (changes or {})).items() if value is not None}


def jaxserve(*arguments, env=None, **options):
    command = [*JAXSERVE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment(env), **options)


def as_stranger():
    """Returns a prefix that runs a command as a user with no passwd entry, who owns our files but is not root."""
    prefix = ["unshare", "--user", "--map-user=54321", "--map-group=54321"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, and user namespaces")
    return prefix


@contextlib.contextmanager
def read_only(folder):
    """Makes a folder read-only. Root ignores that, so the command must run `as_stranger`."""
    subprocess.run(["chmod", "-R", "a-w", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["chmod", "-R", "u+w", folder], check=True)


def reserved_port():
    """Returns a port that refuses connections, and that Linux gives only to a server that asks for it by number."""
    _reservations.append(reserve_port("127.0.0.1"))
    return _reservations[-1].getsockname()[1]


def in_engine(folder, code, server_code="pass"):
    """Returns variables with which an engine first runs `code`, and its parent first runs `server_code`."""
    folder.mkdir(parents=True, exist_ok=True)
    engine = textwrap.indent(textwrap.dedent(code), "    ")
    server = textwrap.indent(textwrap.dedent(server_code), "    ")
    (folder / "sitecustomize.py").write_text(
        f"import sys\nif 'jaxserve.engine' in sys.orig_argv:\n{engine}\nelif 'jaxserve' in sys.orig_argv:\n{server}"
    )
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


class Server(ServerProcess):
    """A server on a test checkpoint. Its engines first run `engine_code`, and its front end `server_code`."""

    def __init__(
        self, folder, model, *flags, engine_code="pass", server_code="", env=None, small=True, prefix=(), cwd=None
    ):
        folder.mkdir()
        self.termination_log = folder / "termination-log"
        self.termination_log.touch()
        server_code = textwrap.dedent(server_code) + (
            f"\nfrom jaxserve.supervisor.crash import report\nreport.TERMINATION_LOG = {str(self.termination_log)!r}"
        )
        model = CHECKPOINTS / model if (CHECKPOINTS / model).exists() else model
        defaults = [f"--{name}={value}" for name, value in SMALL.items()] if small else ["--device=cpu"]
        super().__init__(
            [str(model), *defaults, *map(str, flags)],
            folder / "log",
            env=environment(env) | in_engine(folder, engine_code, server_code),
            prefix=prefix,
            cwd=cwd,
        )
        self.client = None

    def ready(self):
        """Waits until the server is ready, connects `client` to it, and returns the server."""
        until(lambda: self.is_ready or self.ended, 500)
        assert self.is_ready, self.log
        self.address, self.http_address = self.addresses()
        self.client = Client(self.address)
        return self

    def following(self):
        """Waits until a follower's HTTP port is open, and returns the server."""
        self.http_address = until(lambda: re.search(r"/live on (\S+)", self.log))[1]
        return self

    def error(self):
        """Waits for the server to exit, and returns its status and its last two lines."""
        return self.process.wait(120), *self.log.splitlines()[-2:]

    @property
    def engine_pid(self):
        """The process id of the last engine to become ready."""
        return self.engine_pids()[-1]

    def entries(self, **fields):
        """Returns the entries of a JSON log that have these fields. Every whole line must be a JSON object."""
        entries = [json.loads(line) for line in self.log.split("\n")[:-1]]
        return [entry for entry in entries if fields.items() <= entry.items()]

    def grpc_health(self):
        with grpc.insecure_channel(self.address) as channel:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), wait_for_ready=True)
        return answer.ServingStatus.Name(answer.status)

    @functools.cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"http://{self.http_address}/v1", api_key="none", max_retries=0)

    def events(self, route, body, headers=()):
        """Posts a request for a stream of named events, and yields the data of each as it arrives."""
        with contextlib.closing(http.client.HTTPConnection(self.http_address)) as connection:
            connection.request("POST", route, json.dumps(body | {"stream": True}), dict(headers))
            reply = connection.getresponse()
            assert (reply.status, reply.headers.get_content_type()) == (200, "text/event-stream"), reply.read()
            while name_line := reply.readline():
                event = json.loads(reply.readline().removeprefix(b"data: "))
                assert (name_line, reply.readline()) == (f"event: {event['type']}\n".encode(), b"\n")
                yield event

    def http(self, method, route, body=None, headers=()):
        """Sends a plain HTTP request, and returns the status, the headers and the body."""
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
        """Returns each metric's sum over its labels."""
        totals = collections.Counter()
        for sample in self.samples():
            totals[sample.name] += sample.value
        return totals

    def by_replica(self, name):
        """Returns a metric's value for each replica."""
        values = {int(each.labels["engine"]): each.value for each in self.samples() if each.name == name}
        return [values[replica] for replica in sorted(values)]

    def close(self):
        if self.client:
            self.client.close()
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
