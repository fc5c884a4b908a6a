"""The image's stand-ins for vLLM's commands, copied to where the Dockerfile puts them, and run without Docker."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.servers import environment, in_engine

ROOT = Path(__file__).parents[2]
OLD_COMMAND = [sys.executable, "-m", "vllm.entrypoints.openai.api_server"]
# The server says what it would start with, and so opens no port.
PRINT_SETTINGS = """
    import os
    from jaxserve.cli import serve
    def run(arguments):
        config = serve.config_from(arguments)
        print(os.getpid(), config.model, config.host, config.port)
        return 0
    serve.run = run
"""


@pytest.fixture
def in_image(tmp_path):
    dockerfile = (ROOT / "Dockerfile").read_text()
    for sources, destination in re.findall(r"^COPY (configs/.*) /(\S+)$", dockerfile, re.MULTILINE):
        (tmp_path / destination).mkdir(parents=True, exist_ok=True)
        for source in sources.split():
            shutil.copy(ROOT / source, tmp_path / destination)
    programs = tmp_path / "usr/local/bin"
    (programs / "jaxserve").write_text(f'#!/bin/sh\nexec {sys.executable} -m jaxserve "$@"\n')
    (programs / "jaxserve").chmod(0o755)
    python_version = re.search(r"^FROM python:([\d.]+)", dockerfile, re.MULTILINE)[1]
    site_packages = tmp_path / f"usr/local/lib/python{python_version}/site-packages"
    env = environment(in_engine(site_packages, "pass", PRINT_SETTINGS) | {"PATH": str(programs)})

    def run(*command):
        pipe = subprocess.PIPE
        with subprocess.Popen(command, env=env, stdout=pipe, stderr=pipe, text=True) as process:
            output, errors = process.communicate()
        return process, output.split(), errors

    return run


@pytest.mark.parametrize("command", [["vllm", "serve", "/a b"], [*OLD_COMMAND, "--model", "/a b"]], ids=["new", "old"])
def test_vllms_command_becomes_the_server_and_has_vllms_address(in_image, command):
    process, output, errors = in_image(*command, "--no-enable-chunked-prefill")
    assert output == [str(process.pid), "/a", "b", "0.0.0.0", "8000"], errors  # With the same pid, it gets SIGTERM.


def test_a_host_in_a_flag_or_in_the_config_file_is_kept(in_image, tmp_path):
    (tmp_path / "c.yaml").write_text("host: 127.0.0.1")
    assert in_image("vllm", "serve", "m", "--host", "::1")[1][2] == "::1"
    assert in_image("vllm", "serve", "m", "--config", tmp_path / "c.yaml")[1][2] == "127.0.0.1"


def test_vllms_other_commands_are_refused(in_image):
    process, _, errors = in_image("vllm", "bench", "serve")
    assert process.returncode == 2 and "try: jaxserve --help" in errors


def test_the_wheel_has_nothing_named_vllm():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert not [name for name in [*project["project"]["scripts"], *packages] if re.search("vllm|configs", name)]
