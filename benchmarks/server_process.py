"""Starts `jaxserve serve` on free ports and reads its log. The benchmarks and the tests both build on this."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

ADDRESSES = r"gRPC on (\S+), HTTP on ([^\s\"]+)"
ENGINE_PID = r"engine ready \(pid (\d+)"


class ServerProcess:
    """A server whose output goes to the file `log_path`. `prefix` is a command that runs it, such as `unshare`."""

    def __init__(
        self,
        arguments: Sequence[str],
        log_path: Path,
        *,
        env: Mapping[str, str],
        prefix: Sequence[str] = (),
        cwd: str | os.PathLike[str] | None = None,
    ) -> None:
        self.log_path = log_path
        # The last of two equal flags counts, so `arguments` can name other ports.
        command = [*prefix, sys.executable, "-P", "-m", "jaxserve", "serve", "--port=0", "--grpc-port=0", *arguments]
        with log_path.open("w") as log:
            self.process = subprocess.Popen(command, env=env, cwd=cwd, stdout=log, stderr=log)

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")  # The file may end in the middle of a character.

    @property
    def ended(self) -> bool:
        return self.process.poll() is not None

    @property
    def is_ready(self) -> bool:
        """Whether the server has said that it is ready, as text or as JSON. That follows its addresses."""
        return "\nReady." in self.log or '"event": "ready"' in self.log

    def addresses(self) -> tuple[str, str]:
        """Returns the gRPC address and the HTTP address of a server that is ready."""
        return re.findall(ADDRESSES, self.log)[0]

    def children(self) -> list[int]:
        """Returns the process ids of the engines, the standby engines and the grammar compilers."""
        listed = subprocess.run(
            ["ps", "-o", "pid=", "--ppid", str(self.pid)], capture_output=True, text=True, timeout=60
        )
        return [int(pid) for pid in listed.stdout.split()]

    def engine_pids(self) -> list[int]:
        """Returns the process id of each engine that has become ready, oldest first."""
        return [int(pid) for pid in re.findall(ENGINE_PID, self.log)]

    def replica_pid(self, replica: int) -> int:
        """Returns the process id of the last engine of this replica to become ready, on a server that has several."""
        return int(re.findall(f"replica {replica}: {ENGINE_PID}", self.log)[-1])
