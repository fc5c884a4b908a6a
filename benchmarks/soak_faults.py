"""The faults that the soak puts into a server. Each of them ends with the loss of the engine."""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import urlsplit

from launch import BenchmarkServer

OPEN_FILES = 256  # The server's limit.
_LONGEST_FLOOD_SECONDS = 30


class Faults:
    def __init__(self, server: BenchmarkServer, checkpoint: Path) -> None:
        self._server = server
        self._checkpoint = checkpoint
        self.deaths = 0
        self.port_is_free = asyncio.Event()  # While it is not, a new request might never be accepted.
        self.port_is_free.set()

    async def inject(self) -> None:
        """Puts in the next fault in turn, and returns when a new engine serves."""
        faults: list[Callable[[int], Awaitable[None]]] = [
            self._replace_weights,
            self._stop_other_children,
            self._use_up_descriptors,
            self._crash,
            self._remove_checkpoint,
            self._kill_other_children,
            self._stop_engine,
        ]
        fault = faults[self.deaths % len(faults)]
        self.deaths += 1
        await fault(await self._server.engine_pid(self.deaths))
        await self._next_engine()

    async def _replace_weights(self, engine: int) -> None:
        """The new files have the same tensors, full of zeros."""
        for path in list(self._checkpoint.glob("*.safetensors")):
            new = path.with_suffix(".new")
            with path.open("rb") as old:
                length = old.read(8)
                new.write_bytes(length + old.read(int.from_bytes(length, "little")))
            os.truncate(new, path.stat().st_size)
            new.replace(path)
        os.kill(engine, signal.SIGKILL)

    async def _remove_checkpoint(self, engine: int) -> None:
        shutil.rmtree(self._checkpoint, ignore_errors=True)
        os.kill(engine, signal.SIGKILL)

    async def _crash(self, engine: int) -> None:
        os.kill(engine, signal.SIGSEGV)

    async def _stop_engine(self, engine: int) -> None:
        os.kill(engine, signal.SIGSTOP)

    async def _stop_other_children(self, engine: int) -> None:
        await self._signal_other_children(engine, signal.SIGSTOP)
        os.kill(engine, signal.SIGKILL)

    async def _kill_other_children(self, engine: int) -> None:
        await self._signal_other_children(engine, signal.SIGKILL)
        os.kill(engine, signal.SIGKILL)

    async def _use_up_descriptors(self, engine: int) -> None:
        """Idle connections to both ports outnumber the server's descriptors, and it has no spare to fall back on."""
        os.kill(engine, signal.SIGSTOP)  # So the open streams are still open when it dies.
        self.port_is_free.clear()
        await asyncio.sleep(0.5)
        with contextlib.ExitStack() as idle:
            for url in (self._server.url, f"//{self._server.address}"):
                for _ in range(OPEN_FILES):
                    connection = idle.enter_context(socket.socket())
                    connection.setblocking(False)
                    connection.connect_ex(("127.0.0.1", urlsplit(url).port))
                    await asyncio.sleep(0.001)
            await self._kill_other_children(engine)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._next_engine(), _LONGEST_FLOOD_SECONDS)
        await asyncio.sleep(2)  # The server has to notice that they are closed.
        self.port_is_free.set()

    async def _signal_other_children(self, engine: int, number: int) -> None:
        """Those are the spare engine and the grammar checkers."""
        listed = subprocess.run(["pgrep", "-P", str(self._server.pid)], capture_output=True, text=True, timeout=60)
        for pid in set(map(int, listed.stdout.split())) - {engine}:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        await asyncio.sleep(0.3)  # A spare that is taken while it dies would count as one more death.

    async def _next_engine(self) -> None:
        await self._server.engine_pid(self.deaths + 1)
