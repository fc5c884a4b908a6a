"""One engine process: its socket, what it prints, and how it ended."""

import asyncio
import contextlib
import logging
import os
import re
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

from jaxserve import messages
from jaxserve.messages import HEADER, Answer, FromEngine, Notice, Progress, Refusal, Report, ToEngine
from jaxserve.supervisor.death import Death, count_oom_kills
from jaxserve.supervisor.signs import read_signs

log = logging.getLogger("jaxserve")

T = TypeVar("T")

_TICK = 0.1
_HARMLESS_LINES = re.compile(
    r"^Extension modules: "  # Python lists them all after a fatal signal.
    r"|^\[Gloo\] Rank|connected peer ranks"  # Each of Gloo's devices says that it has connected.
    # XLA's scheduler assumes that 80% of a GPU is usable, and logs an error for each program that uses more.
    r"|The byte size of input/output arguments \(\d+\) exceeds the base limit"
)


class EngineProcess:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        *,
        gpu: bool,
    ) -> None:
        self._process, self._reader, self._writer, self._gpu = process, reader, writer, gpu
        self._last_lines: deque[tuple[float, str]] = deque(maxlen=200)
        self._relay = asyncio.create_task(self._relay_output())
        self._oom_kills = count_oom_kills()
        self._silence = 0.0
        self.progress = Progress("starting the engine", deadline=300)
        self.heard = time.monotonic()  # When its last message came.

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
        return cls(process, *await asyncio.open_connection(sock=ours), gpu=environment["JAX_PLATFORMS"] == "cuda")

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def ended(self) -> bool:
        return self._process.returncode is not None or self._reader.at_eof()

    def send(self, message: ToEngine) -> None:
        """Never blocks. What is sent to a dead engine is lost, and whoever listens hears of the death."""
        if not self._writer.is_closing():
            self._writer.write(messages.frame(message))

    async def follow_start(self, show: Callable[[Progress | Notice], None]) -> Answer | Death:
        async def listen() -> Answer | None:
            while isinstance(message := await self._receive(), Progress | Notice):
                self.progress = message if isinstance(message, Progress) else self.progress
                show(message)
            if isinstance(message, Refusal):
                message.kernel = self.progress.kernel
            assert message is None or isinstance(message, Answer)
            return message

        return await self._unless_dead(listen())

    async def watch(self, on_report: Callable[[Report], None], step_timeout: float) -> Death:
        async def listen() -> None:
            while message := await self._receive():
                if isinstance(message, Report):
                    on_report(message)

        self.progress = Progress("serving", deadline=step_timeout)
        return await self._unless_dead(listen())

    def kill(self) -> None:
        """The engine holds nothing worth saving."""
        self._signal(signal.SIGKILL)
        self._writer.transport.abort()

    async def stop(self, wait: float = 5) -> None:
        self.kill()
        await self._wait(wait)

    async def _receive(self) -> FromEngine | None:
        """None once the engine has closed its socket, which it does only by ending."""
        try:
            [size] = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            message: FromEngine = messages.decode_from_engine(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        self._silence, self.heard = 0, time.monotonic()
        return message

    async def _unless_dead(self, listen: Coroutine[Any, Any, T | None]) -> T | Death:
        listening, self._silence = asyncio.create_task(listen), 0
        try:
            # Ticks are counted, not the clock, so that a stall of this process is not blamed on the engine.
            while not listening.done() and self._silence < self.progress.deadline:
                self._silence += _TICK
                await asyncio.wait([listening], timeout=_TICK)
        finally:
            hung = listening.cancel()
        return (None if hung else listening.result()) or await self._examine_death(hung=hung)

    async def _examine_death(self, *, hung: bool) -> Death:
        if hung:
            self._signal(signal.SIGUSR2)  # It prints its stack, if it can.
        await self._wait(0.3 if hung else 2)
        stage, status, name = self.progress.stage, self._process.returncode, None
        if hung and stage == "serving":
            how = f"finished no step in {self.progress.deadline:g} s (--step-timeout)"
        elif hung:
            how = f"hung for {self.progress.deadline:g} s"
        elif status is None:
            how = "closed its socket"
        elif status < 0:
            name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
            how = f"was killed by {name}"
        else:
            how = f"exited with status {status}"
        # A warning that the engine outlived is not what killed it.
        recent = [line for when, line in self._last_lines if when > self.heard - 1]
        sign = read_signs(stage, name, recent, gpu=self._gpu, hung=hung, oom_kill=count_oom_kills() > self._oom_kills)
        return Death(stage, how, sign, [line for _, line in self._last_lines], self.progress.kernel, hung)

    def _signal(self, number: int) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)  # Popen's own way may reap the process before asyncio does.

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
            if line and not _HARMLESS_LINES.search(line):
                self._last_lines.append((time.monotonic(), line))
                log.warning("engine: %s", line)
