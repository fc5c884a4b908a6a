"""Sets up JAX for the tests' own process, and holds the fixtures that start engines and servers."""

import os
import signal
from pathlib import Path

import hypothesis
import jax
import pytest

from jaxserve.engine import jax_hooks
from tests.support import agents
from tests.support.servers import Server

# Engines that tests start inherit this. It lies outside the clone, so that a second run compiles nothing.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path.home() / ".cache" / "jaxserve" / "tests"))
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 16)
jax_hooks.check_compile_cache_entries()

# A shell starts a background job with SIGINT ignored. Tests that send Ctrl-C need it, here and in their children.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--reverse", action="store_true", help="run the tests last to first, to show that any order works")


def pytest_collection_modifyitems(config, items):
    if config.option.reverse:
        items.reverse()


@pytest.fixture
def serve(tmp_path):
    """Starts `jaxserve serve` for one test."""
    servers = []

    def start(*arguments, **options):
        servers.append(Server(tmp_path / f"server-{len(servers)}", *arguments, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """llama3-tiny on two devices, shared by every test that leaves it as it found it."""
    flags = ["-tp", "2", "--served-model-name", "tiny", "alias"]
    with Server(tmp_path_factory.mktemp("shared") / "server", "llama3-tiny", *flags) as started:
        yield started.ready()


@pytest.fixture(scope="session")
def agent_server(tmp_path_factory):
    """A model that recites reasoning and calls, with no flag that names a format."""
    with agents.start(tmp_path_factory.mktemp("agents")) as started:
        yield started.ready()
