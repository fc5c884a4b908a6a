"""Has each new grammar checked in a process apart, where a bad one harms no request, and keeps the verdicts."""

import asyncio
import contextlib
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import OrderedDict

import msgspec

from jaxserve.grammars.outline import CPU_SECONDS, Fault, Outline, Verdict
from jaxserve.messages import HEADER, Vocabulary, frame
from jaxserve_client.checks import invalid
from jaxserve_client.errors import InternalError
from jaxserve_client.structures import MAX_CHARACTERS

KEPT_VERDICTS = 128
PROCESSES = 2  # So that one slow grammar holds up no other.

_TOO_LARGE = {
    -signal.SIGPROF: f"it takes more than {CPU_SECONDS} s to compile",
    -signal.SIGSEGV: "its rules or references nest too deeply",
    -signal.SIGABRT: "it takes too much memory to compile",
}
_decode = msgspec.msgpack.Decoder(Verdict).decode


class GrammarChecks:
    """No process runs until the first grammar comes."""

    def __init__(self) -> None:
        self._verdicts: OrderedDict[Outline, Verdict] = OrderedDict()
        self._places = asyncio.Semaphore(PROCESSES)
        self._idle: list[Process] = []
        self._closed = False

    async def grammar(self, outline: Outline, vocabulary: Vocabulary) -> str:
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
            await _end(self._idle.pop())

    async def _check(self, outline: Outline, vocabulary: Vocabulary, field: str) -> Verdict:
        self._idle = [process for process in self._idle if process.returncode is None]
        process = self._idle.pop() if self._idle else await _spawn(vocabulary)
        assert process.stdin and process.stdout
        try:
            process.stdin.write(frame(outline))
            [size] = HEADER.unpack(await process.stdout.readexactly(HEADER.size))
            verdict: Verdict = _decode(await process.stdout.readexactly(size))
        except asyncio.IncompleteReadError:
            if reason := _TOO_LARGE.get(status := await process.wait()):
                return Fault(field, f"is too complex: {reason}")
            raise InternalError(f"the process that checks grammars ended, with status {status}") from None
        except asyncio.CancelledError:
            await _end(process)
            raise
        self._idle.append(process)
        if self._closed:
            await self.close()
        return verdict


async def _spawn(vocabulary: Vocabulary) -> Process:
    """It ends when its input does. What it prints could quote a user's grammar."""
    command = sys.executable, "-P", "-m", "jaxserve.grammars"
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True
        )
    except OSError as error:
        raise InternalError(f"the process that checks grammars could not be started: {error}") from None
    assert process.stdin
    process.stdin.write(frame(vocabulary))
    return process


async def _end(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await process.communicate()
