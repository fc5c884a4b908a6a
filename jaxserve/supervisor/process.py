"""One engine process: its socket, what it prints, and how it ended."""

import asyncio
import logging
import math
import os
import re
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from jaxserve.ipc import messages
from jaxserve.ipc.framing import MAX_DESCRIPTORS_PER_SEND, frame, read_frame
from jaxserve.ipc.messages import (
    EngineOutput,
    FromEngine,
    Notice,
    PeerDisconnected,
    Progress,
    StartupFailure,
    StartupReply,
    ToEngine,
)
from jaxserve.supervisor import children
from jaxserve.supervisor.crash.report import EngineCrash, count_oom_kills
from jaxserve.supervisor.crash.signatures import STOPPED, read_signs

log = logging.getLogger("jaxserve")

T = TypeVar("T")

_TICK = 0.1
_STOPPED_SECONDS = 2  # An engine that is found stopped after this long a silence in its start is given up.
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
        connection: socket.socket,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        *,
        gpu: bool,
    ) -> None:
        self._process, self._reader, self._writer, self._gpu = process, reader, writer, gpu
        self._socket = connection
        self._last_lines: deque[tuple[float, str]] = deque(maxlen=200)
        self._relay = asyncio.create_task(self._relay_output())
        self._oom_kills = count_oom_kills()
        self._silence = 0.0
        self._serving = False
        self._lost_peer = False
        self.progress = Progress("starting the engine", deadline=300)
        self.heard = time.monotonic()  # When its last message came.

    @classmethod
    async def spawn(cls, environment: Mapping[str, str]) -> "EngineProcess":
        """Raises one of `children.SPAWN_ERRORS`, and then leaves nothing open."""
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_connection(sock=ours)
            try:
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", "jaxserve.engine", str(theirs.fileno()), str(os.getpid())),
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=asyncio.subprocess.STDOUT,
                    start_new_session=True,  # Ctrl-C is for the front end, which decides when the engine ends.
                )
            except BaseException:
                writer.transport.abort()
                raise
        return cls(process, ours, reader, writer, gpu=environment["JAX_PLATFORMS"] == "cuda")

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def ended(self) -> bool:
        return self._process.returncode is not None or self._reader.at_eof()

    @property
    def stopped(self) -> bool:
        return children.is_stopped(self._process)

    def send(self, message: ToEngine) -> None:
        """Never blocks. What is sent to a dead engine is lost, and whoever listens hears of the death."""
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    def send_with_descriptors(self, message: ToEngine, descriptors: Sequence[int]) -> None:
        """Sends the first message with copies of these open files. One byte of it carries each batch."""
        data = frame(message)
        try:
            for first in range(0, len(descriptors), MAX_DESCRIPTORS_PER_SEND):
                socket.send_fds(self._socket, [data[:1]], descriptors[first : first + MAX_DESCRIPTORS_PER_SEND])
                data = data[1:]
        except OSError as error:
            log.warning("the engine could not be given the checkpoint's files: %s", error)
            self.kill()
        else:
            self._writer.write(data)

    async def follow_start(self, show: Callable[[Progress | Notice], None]) -> StartupReply | EngineCrash:
        async def listen() -> StartupReply | None:
            while isinstance(message := await self._receive(), Progress | Notice):
                self.progress = message if isinstance(message, Progress) else self.progress
                show(message)
            if isinstance(message, StartupFailure):
                message.kernel = self.progress.kernel
            assert message is None or isinstance(message, StartupReply)
            return message

        return await self._unless_dead(listen(), _STOPPED_SECONDS)

    async def watch(self, on_report: Callable[[EngineOutput], None], step_timeout: float) -> EngineCrash:
        async def listen() -> None:
            while message := await self._receive():
                if isinstance(message, EngineOutput):
                    on_report(message)

        self._serving = True
        self.progress = Progress("serving", deadline=step_timeout)
        return await self._unless_dead(listen(), math.inf)  # The deadline of a step is short enough.

    def kill(self) -> None:
        """The engine holds nothing worth saving."""
        children.send_signal(self._process, signal.SIGKILL)
        self._writer.transport.abort()

    async def stop(self, wait: float = 5) -> None:
        self.kill()
        await self._wait(wait)

    async def _receive(self) -> FromEngine | None:
        """None once the engine has closed its socket, which it does only by ending."""
        try:
            message: FromEngine = messages.decode_from_engine(await read_frame(self._reader))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        self._silence, self.heard = 0, time.monotonic()
        if isinstance(message, PeerDisconnected):
            self._lost_peer = True
            return await self._receive()
        return message

    async def _unless_dead(self, listen: Coroutine[Any, Any, T | None], most_stopped: float) -> T | EngineCrash:
        listening = asyncio.create_task(listen)
        self._silence = 0
        try:
            # Ticks are counted, not the clock, so that a stall of this process is not blamed on the engine.
            while not listening.done() and self._silence < self.progress.deadline:
                self._silence += _TICK
                await asyncio.wait([listening], timeout=_TICK)
                if self._silence > most_stopped and self.stopped:
                    return EngineCrash(
                        self.progress.phase, "stood still", STOPPED, [line for _, line in self._last_lines]
                    )
        finally:
            hung = listening.cancel()
        return (None if hung else listening.result()) or await self._examine_death(hung=hung)

    async def _examine_death(self, *, hung: bool) -> EngineCrash:
        if hung:
            children.send_signal(self._process, signal.SIGUSR2)  # It prints its stack, if it can.
        await self._wait(0.3 if hung else 2)
        stage, status, name = self.progress.phase, self._process.returncode, None
        if hung and self._serving:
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
        sign = read_signs(
            name,
            recent,
            gpu=self._gpu,
            oom_kill=count_oom_kills() > self._oom_kills,
            lost_peer=self._lost_peer,
            in_collective=self.progress.collective,
            hung_in_step=hung and self._serving,
        )
        return EngineCrash(stage, how, sign, [line for _, line in self._last_lines], self.progress.kernel, hung)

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
