"""Compiles each new grammar in a separate checker process, where a bad one harms no request, and caches the results."""

import asyncio
import logging
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import OrderedDict
from functools import partial

import msgspec

from jaxserve.grammars.spec import CPU_SECONDS, GrammarRejection, GrammarSpec, Verdict
from jaxserve.ipc.framing import frame, read_frame
from jaxserve.ipc.messages import Vocabulary
from jaxserve.supervisor import children
from jaxserve_client.checks import invalid
from jaxserve_client.errors import InternalError, UnavailableError
from jaxserve_client.structured_outputs import MAX_CHARACTERS

log = logging.getLogger("jaxserve")

CACHE_SIZE = 128
MAX_CHECKERS = 2  # With two, one slow grammar holds up no other.
MAX_ATTEMPTS = 4  # For one grammar, if its checkers are lost through no fault of its own.
DEADLINE_SECONDS = 12 * CPU_SECONDS  # A checker limits its own CPU time, so this is only for one that does not run.

_POLL_SECONDS = 0.1
# The exit statuses of a checker that its grammar was too much for.
_TOO_COMPLEX_REASONS: dict[int, str] = {
    -signal.SIGPROF: f"it takes more than {CPU_SECONDS} s to compile",
    -signal.SIGSEGV: "its rules or references nest too deeply",
    -signal.SIGABRT: "it takes too much memory to compile",
}
_decode = msgspec.msgpack.Decoder(Verdict).decode


class GrammarCompiler:
    """A small pool of checker processes behind an LRU cache. No process runs until the first grammar comes."""

    def __init__(self) -> None:
        self._cache: OrderedDict[GrammarSpec, Verdict] = OrderedDict()
        self._checker_slots = asyncio.Semaphore(MAX_CHECKERS)
        self._idle_checkers: list[Process] = []
        self._closed = False

    async def compile(self, spec: GrammarSpec, vocabulary: Vocabulary) -> str:
        """Returns the grammar in Lark, which the engine is then sure to compile, or raises InvalidRequestError."""
        field = spec.parts[0].field if len(spec.parts) == 1 else "tools"
        if not vocabulary.ends:
            raise invalid(field, "needs a model with a tokenizer and an end token")
        size = sum(len(part.text) for part in spec.parts)
        if size > MAX_CHARACTERS:
            raise invalid(field, f"are too large: their schemas have {size} characters, and may have {MAX_CHARACTERS}")

        if spec not in self._cache:
            async with self._checker_slots:
                if spec not in self._cache:  # Another request may have compiled it during the wait.
                    self._cache[spec] = await self._check(spec, vocabulary, field)
        verdict = self._cache[spec]
        self._cache.move_to_end(spec)
        if len(self._cache) > CACHE_SIZE:
            self._cache.popitem(last=False)

        if isinstance(verdict, GrammarRejection):
            raise invalid(verdict.field, verdict.problem)
        return verdict

    async def close(self) -> None:
        self._closed = True
        while self._idle_checkers:
            await children.end(self._idle_checkers.pop())

    async def _check(self, spec: GrammarSpec, vocabulary: Vocabulary, field: str) -> Verdict:
        """Asks a checker for its verdict, and asks another if that one is lost."""
        for _ in range(MAX_ATTEMPTS):
            process = await self._take_checker(vocabulary)
            verdict = None
            try:
                verdict = await _ask(process, spec)
            finally:
                if verdict is None or self._closed:
                    await children.end(process)
                else:
                    self._idle_checkers.append(process)
            if verdict is not None:
                return verdict
            if reason := _TOO_COMPLEX_REASONS.get(process.returncode or 0):
                return GrammarRejection(field, f"is too complex: {reason}")
            log.warning("the grammar compiler (pid %d) gave no answer, and is replaced", process.pid)
        raise InternalError(
            f"{MAX_ATTEMPTS} grammar compilers in a row were lost, the last with status {process.returncode}"
        )

    async def _take_checker(self, vocabulary: Vocabulary) -> Process:
        while self._idle_checkers:
            process = self._idle_checkers.pop()
            if process.returncode is None:
                return process
        return await _spawn(vocabulary)


async def _spawn(vocabulary: Vocabulary) -> Process:
    """Starts a checker, which exits when its input closes. Its stderr is dropped, since it could quote a grammar."""
    command = [sys.executable, "-P", "-m", "jaxserve.grammars"]
    spawn = partial(
        asyncio.create_subprocess_exec, *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True
    )
    try:
        process = await children.spawn_with_backoff("the grammar compiler", spawn)
    except children.SpawnError as error:
        raise UnavailableError(error.problem) from None
    assert process.stdin
    process.stdin.write(frame(vocabulary))
    return process


async def _ask(process: Process, spec: GrammarSpec) -> Verdict | None:
    """Returns the checker's verdict, or None if the checker exits, is stopped or misses its deadline."""
    assert process.stdin
    process.stdin.write(frame(spec))
    reading = asyncio.create_task(_read_verdict(process))
    try:
        # The deadline counts polls and not clock time, so that a stall of this process is not blamed on the checker.
        for _ in range(round(DEADLINE_SECONDS / _POLL_SECONDS)):
            await asyncio.wait([reading], timeout=_POLL_SECONDS)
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
