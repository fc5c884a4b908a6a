"""Runs a grammar compiler process: it reads a vocabulary, and then answers each `GrammarSpec` with a verdict.

A grammar can overflow the stack, fill the memory or take minutes. Here that ends only this process.
"""

import resource
import signal
import sys
import threading

import msgspec

from jaxserve.grammars import lark
from jaxserve.grammars.matching import open_vocabulary
from jaxserve.grammars.spec import CPU_SECONDS, GrammarSpec
from jaxserve.ipc.framing import BlockingReader, frame
from jaxserve.ipc.messages import Vocabulary

MAX_MEMORY_BYTES = 2 * 2**30
# This is less than any thread of an engine has, so a grammar that compiles here cannot overflow the stack there.
STACK_BYTES = 2**20


def serve() -> None:
    messages = iter(BlockingReader(sys.stdin.fileno(), bytes))
    tokenizer = open_vocabulary(msgspec.msgpack.decode(next(messages), type=Vocabulary))
    for message in messages:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Its signal ends the process.
        sys.stdout.buffer.write(frame(lark.write(msgspec.msgpack.decode(message, type=GrammarSpec), tokenizer)))
        sys.stdout.buffer.flush()


def lower_limit(kind: int, maximum: int) -> None:
    """Sets a resource limit, unless it is already lower."""
    soft_limit, _ = resource.getrlimit(kind)
    if not 0 <= soft_limit <= maximum:  # A negative limit means unlimited.
        resource.setrlimit(kind, (maximum, maximum))


def main() -> None:
    lower_limit(resource.RLIMIT_DATA, MAX_MEMORY_BYTES)
    lower_limit(resource.RLIMIT_CORE, 0)
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=serve).start()


main()
