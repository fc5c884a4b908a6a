"""Kills and freezes the engines of a server with two replicas and a host cache, also in the middle of a copy."""

import asyncio
import os
import re
import signal
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from launch import BenchmarkServer

NUM_REPLICAS = 2
_SECONDS_FOR_A_COPY = 10  # An engine that begins none in this time gets its signal anyway.

# An engine finds this through PYTHONPATH.
_SITECUSTOMIZE = """\
import sys
if 'jaxserve.engine' in sys.orig_argv:
    import pathlib, soak_copy_faults
    soak_copy_faults.install(pathlib.Path(__file__).parent)
"""

# Each is a signal, and the system call of the host cache that it interrupts, if any.
_CYCLE = [
    (signal.SIGKILL, None),
    (signal.SIGKILL, "pwritev"),
    (signal.SIGSTOP, "pwritev"),
    (signal.SIGSEGV, None),
    (signal.SIGKILL, "preadv"),
    (signal.SIGSTOP, None),
    (signal.SIGSEGV, "pwritev"),
    (signal.SIGSTOP, "preadv"),
]
_BOTH_EVERY = 7  # With every so many faults, the other replica's engine is killed too.


def environment(folder: Path) -> dict[str, str]:
    """Returns the variables with which a server's engines take their orders from files in `folder`."""
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    return {"PYTHONPATH": f"{folder}:{Path(__file__).parent}"}


def install(folder: Path) -> None:
    """Runs in an engine. Once there is an order for it, its next such call copies half of the bytes, and no more."""

    def interruptible(call: Callable[..., int], descriptor: int, buffers: Sequence[memoryview], offset: int) -> int:
        order = folder / f"{os.getpid()}-{call.__name__}"
        if order.exists() and "host-cache" in os.readlink(f"/proc/self/fd/{descriptor}"):
            call(descriptor, [buffers[0][: len(buffers[0]) // 2]], offset)
            os.kill(os.getpid(), int(order.rename(order.with_suffix(".done")).read_text()))
        return call(descriptor, buffers, offset)

    os.pwritev = partial(interruptible, os.pwritev)
    os.preadv = partial(interruptible, os.preadv)


def shared_bytes() -> int:
    """Returns the shared memory of the whole machine."""
    [kibibytes] = re.findall(r"^Shmem: +(\d+)", Path("/proc/meminfo").read_text(), re.MULTILINE)
    return int(kibibytes) * 1024


class CopyFaults:
    def __init__(self, server: BenchmarkServer, folder: Path) -> None:
        self._server = server
        self._folder = folder
        self._kinds = Counter[str]()
        self.num_injected = 0
        self.port_is_free = asyncio.Event()
        self.port_is_free.set()

    async def inject(self, most: int) -> None:
        """Injects the next fault of the cycle, into at most this many engines. Returns when new ones serve."""
        round_number, position = divmod(self._kinds.total(), len(_CYCLE))
        signal_number, call = _CYCLE[position]
        replica = (round_number + position) % NUM_REPLICAS
        kills_both = most > 1 and self._kinds.total() % _BOTH_EVERY == _BOTH_EVERY - 1

        engine_pid = self._server.replica_pid(replica)
        if call and await self._interrupt_copy(engine_pid, call, signal_number):
            self._kinds[f"{signal_number.name} in {call}"] += 1
        else:
            os.kill(engine_pid, signal_number)
            self._kinds[signal_number.name] += 1
        if kills_both:
            os.kill(self._server.replica_pid(1 - replica), signal.SIGKILL)
        self.num_injected += 1 + kills_both
        await self._server.engine_pid(NUM_REPLICAS + self.num_injected)
        await self._wait_for_tokens()

    async def _interrupt_copy(self, engine_pid: int, call: str, signal_number: int) -> bool:
        draft = self._folder / "draft"
        draft.write_text(str(int(signal_number)))
        order = draft.rename(self._folder / f"{engine_pid}-{call}")
        for _ in range(_SECONDS_FOR_A_COPY * 50):
            await asyncio.sleep(0.02)
            if not order.exists():
                return True
        order.unlink()
        return False

    async def _wait_for_tokens(self) -> None:
        """Otherwise the faults would look like those of a dead GPU, or of a request that kills engines."""
        before = await self._server.metric("vllm:request_generation_tokens_count")
        for _ in range(100):
            await asyncio.sleep(0.05)
            finished = await self._server.metric("vllm:request_generation_tokens_count")
            if all(now > then for now, then in zip(finished, before, strict=True)):
                return

    async def check_end(self, shared_bytes_at_start: int, cache_bytes: int) -> bool:
        """Freezes an engine and kills the server. Returns whether the cache was used, and has then been freed."""
        server = self._server
        print("faults:", ", ".join(f"{count} {kind}" for kind, count in sorted(self._kinds.items())))
        loaded = await server.total("vllm:kv_offload_load_bytes_total")
        num_moved = await server.total("jaxserve:requests_moved_total")
        num_failed = await server.total("jaxserve:host_cache_failed_loads_total")
        print(f"moved {num_moved:.0f} requests, loaded {loaded / 2**20:.0f} MiB, and {num_failed:.0f} loads failed")

        while_serving = shared_bytes() - shared_bytes_at_start
        children = server.children()
        os.kill(server.replica_pid(0), signal.SIGSTOP)
        server.process.kill()
        await asyncio.sleep(5)
        left = shared_bytes() - shared_bytes_at_start
        print(f"shared memory: {while_serving / 2**20:.1f} MiB while serving, {left / 2**20:.1f} after kill -9")
        survivors = [pid for pid in children if os.path.exists(f"/proc/{pid}/exe")]
        if survivors:
            print("processes that outlived the server:", *survivors, file=sys.stderr)
        return loaded > 0 and not survivors and while_serving < 1.1 * cache_bytes and left < 0.1 * cache_bytes
