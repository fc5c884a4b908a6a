"""One engine process: its socket, what it prints, and how it ended."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
from collections import deque
from collections.abc import Mapping

from jaxserve import messages
from jaxserve.messages import HEADER, FromEngine, ToEngine

log = logging.getLogger("jaxserve")


class EngineProcess:
    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process, self._reader, self._writer = process, reader, writer
        self._last_lines: deque[str] = deque(maxlen=50)
        self._relay = asyncio.create_task(self._relay_output())

    @classmethod
    async def spawn(cls, environment: Mapping[str, str]) -> "EngineProcess":
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "jaxserve.engine", str(theirs.fileno()), str(os.getpid())),
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C is for the front end, which decides when the engine ends.
            )
        return cls(process, *await asyncio.open_connection(sock=ours))

    @property
    def pid(self) -> int:
        return self._process.pid

    def send(self, message: ToEngine) -> None:
        """Never blocks. What is sent to a dead engine is lost, and `receive` reports the death."""
        if not self._writer.is_closing():
            self._writer.write(messages.frame(message))

    async def receive(self) -> FromEngine | None:
        """None once the engine has closed its socket, which it does only by ending."""
        try:
            [size] = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            message: FromEngine = messages.decode_from_engine(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        return message

    async def cause_of_death(self) -> str:
        """For after `receive` has returned None. It completes the sentence "The engine ..."."""
        await self._wait(2)
        status = self._process.returncode
        if status is None:
            return "closed its socket"
        if status < 0:
            name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
            hint = " (the kernel sends that when memory runs out)" if name == "SIGKILL" else ""
            return f"was killed by {name}{hint}"
        return f"exited with status {status}" + (f": {self._last_lines[-1][:300]}" if self._last_lines else "")

    async def stop(self) -> None:
        """The engine holds nothing worth saving."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
        self._writer.transport.abort()
        await self._wait(5)

    async def _wait(self, seconds: float) -> None:
        """With a limit, because a process stuck in a GPU's driver can outlast SIGKILL."""
        await asyncio.wait([self._relay, asyncio.create_task(self._process.wait())], timeout=seconds)

    async def _relay_output(self) -> None:
        output = self._process.stdout
        assert output
        while not output.at_eof():
            try:
                line = (await output.readline()).decode(errors="replace").rstrip()
            except ValueError:
                line = "(a line of over 64 KiB)"
            if line:
                self._last_lines.append(line)
                log.warning("engine: %s", line)
