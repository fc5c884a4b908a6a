"""The process that checks grammars: it reads a vocabulary, and then answers each outline with a verdict.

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

MOST_MEMORY = 2 * 2**30
STACK = 2**20  # Less than any thread of an engine has.


def serve() -> None:
    messages = iter(BlockingReader(sys.stdin.fileno(), bytes))
    tokenizer = open_vocabulary(msgspec.msgpack.decode(next(messages), type=Vocabulary))
    for message in messages:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Its signal ends the process.
        sys.stdout.buffer.write(frame(lark.write(msgspec.msgpack.decode(message, type=GrammarSpec), tokenizer)))
        sys.stdout.buffer.flush()


def main() -> None:
    for limit, most in ((resource.RLIMIT_DATA, MOST_MEMORY), (resource.RLIMIT_CORE, 0)):
        if not 0 <= resource.getrlimit(limit)[0] <= most:
            resource.setrlimit(limit, (most, most))
    threading.stack_size(STACK)
    threading.Thread(target=serve).start()


main()
