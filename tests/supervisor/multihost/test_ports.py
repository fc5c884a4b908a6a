"""Reserved ports, in a network namespace that has only two to give."""

import shutil
import subprocess
import sys

import pytest

CROWDED = """
import socket, subprocess, pytest
from jaxserve.supervisor.multihost.ports import reserve_port

subprocess.run("ip link set lo up && echo 40000 40001 > /proc/sys/net/ipv4/ip_local_port_range", shell=True, check=True)
reservation = reserve_port("127.0.0.1")
other = socket.create_server(("127.0.0.1", 0))
with pytest.raises(OSError):
    socket.create_server(("127.0.0.1", 0))
with pytest.raises(OSError):
    socket.create_connection(other.getsockname())
socket.create_server(reservation.getsockname())
"""


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("unshare") and shutil.which("ip")), reason="needs unshare and iproute2")
def test_a_reserved_port_goes_only_to_the_server_that_names_it():
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", CROWDED]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
