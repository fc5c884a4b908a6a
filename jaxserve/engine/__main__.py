"""The engine process: `python -m jaxserve.engine SOCKET PARENT`, which only the supervisor starts."""

import contextlib
import ctypes
import faulthandler
import gc
import os
import signal
import socket
import sys
import traceback

from jaxserve.open_files import allow_many_open_files

_PR_SET_PDEATHSIG = 1


def exit_with_parent(parent: int) -> None:
    """Has the kernel kill this process when its parent exits.

    The socket closes then too, but an engine that is hung or stopped would not notice that.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(0)


def main() -> None:
    gc.disable()  # Until the engine is ready. Imports and tracing make many objects, and nearly all of them stay.
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR2, all_threads=False)  # How the supervisor asks a hung engine where it is.
    exit_with_parent(int(sys.argv[2]))
    allow_many_open_files()  # A converted checkpoint can come as thousands of them.
    from jaxserve.ipc.framing import Link, LinkClosed, PeerLost
    from jaxserve.ipc.messages import PeerDisconnected, decode_to_engine

    link = Link(socket.socket(fileno=int(sys.argv[1])), decode_to_engine)
    status = 0
    try:
        from jaxserve.engine.main import serve  # Imports JAX, which a standby engine does before it is needed.

        serve(link)
    except LinkClosed:
        pass
    except PeerLost as lost:
        print(f"PeerLost: {lost}")
        with contextlib.suppress(LinkClosed):
            link.send(PeerDisconnected())
        status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    os._exit(status)  # An orderly exit would wait for a device that may never answer.


main()
