"""One engine process, as its supervisor sees it: its socket, its output, and how it ended."""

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
from typing import Any, NamedTuple, TypeVar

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
    decode_from_engine,
)
from jaxserve.supervisor import children
from jaxserve.supervisor.crash import signatures
from jaxserve.supervisor.crash.oom_kills import count_oom_kills
from jaxserve.supervisor.crash.report import EngineCrash

log = logging.getLogger("jaxserve")

T = TypeVar("T")

_TICK_SECONDS = 0.1
# After this long a silence during start-up, an engine that a signal has stopped counts as crashed.
_STOPPED_SECONDS = 2
# An engine that has been silent for this share of --step-timeout counts as stalled, and other replicas take over.
_STALL_SHARE = 1 / 12
_MIN_STALL_SECONDS = 2  # An idle engine sends a heartbeat every second.
_HARMLESS_LINES = re.compile(
    r"^Extension modules: "  # Python lists them all after a fatal signal.
    r"|^\[Gloo\] Rank|connected peer ranks"  # Each of Gloo's devices says that it has connected.
    # XLA's scheduler assumes that 80% of a GPU is usable, and logs an error for each program that uses more.
    r"|The byte size of input/output arguments \(\d+\) exceeds the base limit"
)


class EngineListener(NamedTuple):
    """What to call while an engine serves."""

    on_output: Callable[[EngineOutput], None] = lambda output: None
    # The engine has closed its socket or has stalled. Finding out why, and whether it is lost, takes longer.
    on_silent: Callable[[], None] = lambda: None
    on_resumed: Callable[[], None] = lambda: None  # An engine that had stalled has sent a message after all.
    # It takes the times between which `on_output` ran, and returns the seconds to wait before the next message.
    pause_after: Callable[[float, float], float] = lambda start, end: 0


class EngineProcess:
    """Sends messages to one engine process, relays its output to the log, and notices a crash or a hang."""

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        connection: socket.socket,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        *,
        gpu: bool,
    ) -> None:
        self._process = process
        self._socket = connection
        self._reader = reader
        self._writer = writer
        self._gpu = gpu
        self._output: deque[tuple[float, str]] = deque(maxlen=200)  # The last lines, each with its time.
        self._relay_task = asyncio.create_task(self._relay_output())
        self._oom_kills_at_start = count_oom_kills()
        self._silent_seconds = 0.0
        self._serving = False
        self._listener = EngineListener()
        self._stall_seconds = math.inf
        self._stalled = False
        self._lost_peer = False
        self.progress = Progress("starting the engine", deadline=300)
        self.last_message_time = time.monotonic()

    @classmethod
    async def spawn(cls, environment: Mapping[str, str]) -> "EngineProcess":
        """Starts an engine process. If that fails, it leaves nothing open and raises one of `children.SPAWN_ERRORS`."""
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            reader, writer = await asyncio.open_connection(sock=parent_socket)
            descriptor = child_socket.fileno()
            command = [sys.executable, "-P", "-m", "jaxserve.engine", str(descriptor), str(os.getpid())]
            try:
                process = await asyncio.create_subprocess_exec(
                    *command,
                    env=environment,
                    pass_fds=[descriptor],
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=asyncio.subprocess.STDOUT,
                    start_new_session=True,  # Ctrl-C is for the front end, which decides when the engine ends.
                )
            except BaseException:
                writer.transport.abort()
                raise
        gpu = environment["JAX_PLATFORMS"] == "cuda"
        return cls(process, parent_socket, reader, writer, gpu=gpu)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def ended(self) -> bool:
        return self._process.returncode is not None or self._reader.at_eof()

    @property
    def stopped(self) -> bool:
        """Whether a signal such as SIGSTOP has suspended the process."""
        return children.is_stopped(self._process)

    def send(self, message: ToEngine) -> None:
        """Sends without blocking. A message to a crashed engine is dropped, and `watch` reports the crash."""
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    def send_with_descriptors(self, message: ToEngine, descriptors: Sequence[int]) -> None:
        """Sends the first message together with copies of these open files.

        Descriptors travel only with data, so each batch of them goes with one byte of the message.
        """
        data = frame(message)
        try:
            for start in range(0, len(descriptors), MAX_DESCRIPTORS_PER_SEND):
                batch = descriptors[start : start + MAX_DESCRIPTORS_PER_SEND]
                socket.send_fds(self._socket, [data[:1]], batch)
                data = data[1:]
        except OSError as error:
            log.warning("the engine could not be given its files: %s", error)
            self.kill()
            return
        self._writer.write(data)

    async def wait_for_startup(self, show: Callable[[Progress | Notice], None]) -> StartupReply | EngineCrash:
        """Passes the engine's progress to `show`, until the engine answers its first message or crashes."""
        return await self._listen_until_crash(self._read_startup(show), _STOPPED_SECONDS)

    async def watch(self, listener: EngineListener, step_timeout: float, *, has_peers: bool) -> EngineCrash:
        """Passes each step's output to the listener, until the engine crashes or hangs.

        With `has_peers`, other replicas can take its streams, so it is not waited for if it is stopped or stalls.
        """

        async def read_outputs() -> None:
            while message := await self._receive():
                if self._stalled:
                    self._end_stall()
                if isinstance(message, EngineOutput):
                    listener.on_output(message)
                    # Even a pause of 0 lets the other replicas have their turn before this one's next output.
                    pause = listener.pause_after(self.last_message_time, time.monotonic())
                    await asyncio.sleep(pause)
            listener.on_silent()

        self._serving = True
        self._listener = listener
        self.progress = Progress("serving", deadline=step_timeout)
        stopped_after = math.inf  # The deadline of a step finds a stopped engine too.
        if has_peers:
            stopped_after = 0
            self._stall_seconds = max(step_timeout * _STALL_SHARE, _MIN_STALL_SECONDS)
        return await self._listen_until_crash(read_outputs(), stopped_after)

    def kill(self) -> None:
        """Sends SIGKILL at once, since the engine holds nothing worth saving."""
        children.send_signal(self._process, signal.SIGKILL)
        self._writer.transport.abort()

    async def stop(self, wait: float = 5) -> None:
        """Kills the engine, and waits up to `wait` seconds for it to exit."""
        self.kill()
        await self._wait_for_exit(wait)

    async def _read_startup(self, show: Callable[[Progress | Notice], None]) -> StartupReply | None:
        while True:
            message = await self._receive()
            if not isinstance(message, Progress | Notice):
                break
            if isinstance(message, Progress):
                self.progress = message
            show(message)
        if isinstance(message, StartupFailure):
            message.kernel = self.progress.kernel
        assert message is None or isinstance(message, StartupReply)
        return message

    async def _receive(self) -> FromEngine | None:
        """Returns the next message, or None once the engine has closed its socket, which it does only by exiting."""
        try:
            body = await read_frame(self._reader)
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        message: FromEngine = decode_from_engine(body)
        self._silent_seconds = 0
        self.last_message_time = time.monotonic()
        if type(message) is PeerDisconnected:
            self._lost_peer = True
            return await self._receive()
        return message

    async def _listen_until_crash(self, listen: Coroutine[Any, Any, T | None], stopped_after: float) -> T | EngineCrash:
        """Returns the result of `listen`, or the crash if it returns None or the engine misses its deadline.

        After `stopped_after` seconds of silence, an engine that a signal has stopped is given up too.
        """
        listener = asyncio.create_task(listen)
        self._silent_seconds = 0
        try:
            # This counts ticks and ignores the clock, so that a stall of this process is not blamed on the engine.
            while not listener.done() and self._silent_seconds < self.progress.deadline:
                self._silent_seconds += _TICK_SECONDS
                await asyncio.wait([listener], timeout=_TICK_SECONDS)
                if self._silent_seconds > stopped_after and self.stopped:
                    return EngineCrash(self.progress.phase, "made no progress", signatures.STOPPED, self._last_lines())
                if self._silent_seconds > self._stall_seconds and not self._stalled:
                    self._begin_stall()
            hung = not listener.done()
        finally:
            listener.cancel()
        result = None if hung else listener.result()
        if result is None:
            return await self._diagnose_crash(hung=hung)
        return result

    def _begin_stall(self) -> None:
        log.warning("the engine has finished no step in %g s, so other replicas take over", self._stall_seconds)
        self._stalled = True
        self._listener.on_silent()

    def _end_stall(self) -> None:
        """Doubles the limit, so that an engine whose steps are only slow does not keep losing its streams."""
        self._stall_seconds *= 2
        log.info("the engine has answered, and takes requests again")
        self._stalled = False
        self._listener.on_resumed()

    async def _diagnose_crash(self, *, hung: bool) -> EngineCrash:
        if hung:
            children.send_signal(self._process, signal.SIGUSR2)  # The engine prints its stack, if it can.
        await self._wait_for_exit(0.3 if hung else 2)

        signal_name = None if hung else _signal_name(self._process.returncode)
        # A warning that the engine outlived is not what crashed it.
        recent_lines = [line for when, line in self._output if when > self.last_message_time - 1]
        signature = signatures.diagnose(
            signal_name,
            recent_lines,
            gpu=self._gpu,
            oom_kill=count_oom_kills() > self._oom_kills_at_start,
            lost_peer=self._lost_peer,
            in_collective=self.progress.collective,
            hung_in_step=hung and self._serving,
        )
        return EngineCrash(
            phase=self.progress.phase,
            how=self._describe_end(hung=hung),
            signature=signature,
            last_lines=self._last_lines(),
            kernel=self.progress.kernel,
            hung=hung,
        )

    def _describe_end(self, *, hung: bool) -> str:
        """Returns the words that complete "the engine ..."."""
        status = self._process.returncode
        if hung and self._serving:
            return f"finished no step in {self.progress.deadline:g} s (--step-timeout)"
        if hung:
            return f"hung for {self.progress.deadline:g} s"
        if status is None:
            return "closed its socket"
        if status < 0:
            return f"was killed by {_signal_name(status)}"
        return f"exited with status {status}"

    def _last_lines(self) -> list[str]:
        return [line for _, line in self._output]

    async def _wait_for_exit(self, seconds: float) -> None:
        """Waits for the process and its last output. There is a limit, since a GPU driver can outlast SIGKILL."""
        exited = asyncio.create_task(self._process.wait())
        await asyncio.wait([self._relay_task, exited], timeout=seconds)

    async def _relay_output(self) -> None:
        stdout = self._process.stdout
        assert stdout
        while not stdout.at_eof():
            try:
                data = await stdout.readline()
                line = data.decode(errors="replace").rstrip()
            except ValueError:
                line = "(a line of over 64 KiB)"
            if line and not _HARMLESS_LINES.search(line):
                self._output.append((time.monotonic(), line))
                fields = {"event": "engine_output", "pid": self.pid}
                log.warning("engine: %s", line, extra={"fields": fields})


def _signal_name(status: int | None) -> str | None:
    """Returns the name of the signal that an exit status stands for, or None if it stands for none."""
    if status is None or status >= 0:
        return None
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"signal {-status}"
