"""Injects the soak test's faults into a server. Each of them ends with the loss of the engine."""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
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
        self.num_injected = 0
        self.port_is_free = asyncio.Event()  # While it is not, a new request might never be accepted.
        self.port_is_free.set()

    async def inject(self, most: int) -> None:
        """Injects the next fault of the cycle, which costs one engine, and returns when a new engine serves."""
        faults: list[Callable[[int], Awaitable[None]]] = [
            self._replace_weights,
            self._stop_other_children,
            self._use_up_descriptors,
            self._segfault,
            self._remove_checkpoint,
            self._kill_other_children,
            self._stop_engine,
        ]
        fault = faults[self.num_injected % len(faults)]
        self.num_injected += 1
        engine_pid = await self._server.engine_pid(self.num_injected)
        await fault(engine_pid)
        await self._wait_for_next_engine()

    async def _replace_weights(self, engine_pid: int) -> None:
        """Replaces each safetensors file with one that has the same tensors, full of zeros."""
        for path in list(self._checkpoint.glob("*.safetensors")):
            new = path.with_suffix(".new")
            with path.open("rb") as old:
                header_length = old.read(8)
                header = old.read(int.from_bytes(header_length, "little"))
            new.write_bytes(header_length + header)
            os.truncate(new, path.stat().st_size)
            new.replace(path)
        os.kill(engine_pid, signal.SIGKILL)

    async def _remove_checkpoint(self, engine_pid: int) -> None:
        shutil.rmtree(self._checkpoint, ignore_errors=True)
        os.kill(engine_pid, signal.SIGKILL)

    async def _segfault(self, engine_pid: int) -> None:
        os.kill(engine_pid, signal.SIGSEGV)

    async def _stop_engine(self, engine_pid: int) -> None:
        os.kill(engine_pid, signal.SIGSTOP)

    async def _stop_other_children(self, engine_pid: int) -> None:
        await self._signal_other_children(engine_pid, signal.SIGSTOP)
        os.kill(engine_pid, signal.SIGKILL)

    async def _kill_other_children(self, engine_pid: int) -> None:
        await self._signal_other_children(engine_pid, signal.SIGKILL)
        os.kill(engine_pid, signal.SIGKILL)

    async def _use_up_descriptors(self, engine_pid: int) -> None:
        """Opens more idle connections than the server has descriptors, and kills the standby with the engine."""
        os.kill(engine_pid, signal.SIGSTOP)  # This keeps the streams open until it is killed.
        self.port_is_free.clear()
        await asyncio.sleep(0.5)
        with contextlib.ExitStack() as idle:
            for url in (self._server.url, f"//{self._server.address}"):
                for _ in range(OPEN_FILES):
                    connection = idle.enter_context(socket.socket())
                    connection.setblocking(False)
                    connection.connect_ex(("127.0.0.1", urlsplit(url).port))
                    await asyncio.sleep(0.001)
            await self._kill_other_children(engine_pid)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wait_for_next_engine(), _LONGEST_FLOOD_SECONDS)
        await asyncio.sleep(2)  # The server has to notice that they are closed.
        self.port_is_free.set()

    async def _signal_other_children(self, engine_pid: int, signal_number: int) -> None:
        """Sends a signal to the standby engine and the grammar compilers."""
        for pid in set(self._server.children()) - {engine_pid}:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal_number)
        await asyncio.sleep(0.3)  # A standby that is taken while it exits would count as one more crash.

    async def _wait_for_next_engine(self) -> None:
        await self._server.engine_pid(self.num_injected + 1)
