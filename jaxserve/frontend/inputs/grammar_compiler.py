"""Has each new grammar checked in a process apart, where a bad one harms no request, and keeps the verdicts."""

import asyncio
import logging
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import OrderedDict
from functools import partial

import msgspec

from jaxserve.grammars.spec import CPU_SECONDS, Fault, GrammarSpec, Verdict
from jaxserve.ipc.framing import frame, read_frame
from jaxserve.ipc.messages import Vocabulary
from jaxserve.supervisor import children
from jaxserve_client.checks import invalid
from jaxserve_client.errors import InternalError, UnavailableError
from jaxserve_client.structures import MAX_CHARACTERS

log = logging.getLogger("jaxserve")

KEPT_VERDICTS = 128
PROCESSES = 2  # So that one slow grammar holds up no other.
ATTEMPTS = 4  # For one grammar, if its checkers are lost through no fault of its own.
DEADLINE_SECONDS = 12 * CPU_SECONDS  # A checker limits its own CPU time, so this is only for one that does not run.

_TICK = 0.1
_TOO_LARGE: dict[int, str] = {
    -signal.SIGPROF: f"it takes more than {CPU_SECONDS} s to compile",
    -signal.SIGSEGV: "its rules or references nest too deeply",
    -signal.SIGABRT: "it takes too much memory to compile",
}
_decode = msgspec.msgpack.Decoder(Verdict).decode


class GrammarCompiler:
    """No process runs until the first grammar comes."""

    def __init__(self) -> None:
        self._verdicts: OrderedDict[GrammarSpec, Verdict] = OrderedDict()
        self._places = asyncio.Semaphore(PROCESSES)
        self._idle: list[Process] = []
        self._closed = False

    async def grammar(self, outline: GrammarSpec, vocabulary: Vocabulary) -> str:
        """One that the engine can compile, in Lark."""
        field = outline.parts[0].field if len(outline.parts) == 1 else "tools"
        if not vocabulary.ends:
            raise invalid(field, "needs a model with a tokenizer and an end token")
        if (size := sum(len(part.text) for part in outline.parts)) > MAX_CHARACTERS:
            raise invalid(field, f"are too large: their schemas have {size} characters, and may have {MAX_CHARACTERS}")
        if outline not in self._verdicts:
            async with self._places:
                if outline not in self._verdicts:
                    self._verdicts[outline] = await self._check(outline, vocabulary, field)
        verdict = self._verdicts[outline]
        self._verdicts.move_to_end(outline)
        if len(self._verdicts) > KEPT_VERDICTS:
            self._verdicts.popitem(last=False)
        if isinstance(verdict, Fault):
            raise invalid(verdict.field, verdict.complaint)
        return verdict

    async def close(self) -> None:
        self._closed = True
        while self._idle:
            await children.end(self._idle.pop())

    async def _check(self, outline: GrammarSpec, vocabulary: Vocabulary, field: str) -> Verdict:
        for _ in range(ATTEMPTS):
            self._idle = [process for process in self._idle if process.returncode is None]
            process = self._idle.pop() if self._idle else await _spawn(vocabulary)
            verdict = None
            try:
                verdict = await _ask(process, outline)
            finally:
                if verdict is None or self._closed:
                    await children.end(process)
                else:
                    self._idle.append(process)
            if verdict is not None:
                return verdict
            if reason := _TOO_LARGE.get(process.returncode or 0):
                return Fault(field, f"is too complex: {reason}")
            log.warning("the grammar checker (pid %d) gave no answer, and is replaced", process.pid)
        raise InternalError(
            f"{ATTEMPTS} grammar checkers in a row were lost, the last with status {process.returncode}"
        )


async def _spawn(vocabulary: Vocabulary) -> Process:
    """It ends when its input does. What it prints could quote a user's grammar."""
    command = sys.executable, "-P", "-m", "jaxserve.grammars"
    spawn = partial(
        asyncio.create_subprocess_exec, *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True
    )
    try:
        process = await children.spawn_with_backoff("the grammar checker", spawn)
    except children.SpawnError as error:
        raise UnavailableError(error.problem) from None
    assert process.stdin
    process.stdin.write(frame(vocabulary))
    return process


async def _ask(process: Process, outline: GrammarSpec) -> Verdict | None:
    """Returns None if the checker ends, is stopped or misses its deadline."""
    assert process.stdin
    process.stdin.write(frame(outline))
    reading = asyncio.create_task(_read_verdict(process))
    try:
        # Ticks are counted, not the clock, so that a stall of this process is not blamed on the checker.
        for _ in range(round(DEADLINE_SECONDS / _TICK)):
            await asyncio.wait([reading], timeout=_TICK)
            if reading.done():
                return reading.result()
            if children.is_stopped(process):
                break
        return None
    finally:
        reading.cancel()


async def _read_verdict(process: Process) -> Verdict | None:
    assert process.stdout
    try:
        verdict: Verdict = _decode(await read_frame(process.stdout))
    except asyncio.IncompleteReadError:
        return None
    return verdict
