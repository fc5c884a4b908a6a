"""The engine process: `python -m jaxserve.engine SOCKET PARENT`, which only the supervisor starts."""

import faulthandler
import gc
import os
import sys
import threading
import time
import traceback

from jaxserve.engine.link import Link
from jaxserve.engine.startup import start_engine
from jaxserve.errors import StartupError
from jaxserve.messages import Abort, Add, Refusal, Start


def serve(link: Link) -> None:
    [start] = link.receive(wait=True)
    assert isinstance(start, Start)
    try:
        engine, ready = start_engine(start, link.send)
    except StartupError as error:
        link.send(Refusal(error.problem, error.fix))
        return
    gc.freeze()  # Or each full collection would walk all that tracing left behind, and stall a step.
    link.send(ready)
    while True:
        for message in link.receive(wait=engine.idle):
            match message:
                case Add():
                    engine.scheduler.add(message)
                case Abort():
                    engine.scheduler.remove(message.id)
        link.send(engine.turn())


def exit_with(parent: int) -> None:
    """The link tells of the parent's death too, but nobody reads it during a long load or a hung step."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


def main() -> None:
    faulthandler.enable(all_threads=False)
    threading.Thread(target=exit_with, args=(int(sys.argv[2]),), daemon=True).start()
    status = 0
    try:
        serve(Link(int(sys.argv[1])))
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
        status = 1
    os._exit(status)  # An orderly exit would wait for a device that may never answer.


main()
