"""What the benchmarks share: a real server on loopback, and how figures are shown."""

import asyncio
import contextlib
import os
import re
import resource
import statistics
import sys
from collections.abc import AsyncIterator
from typing import Any

from jaxserve import AsyncClient

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Server:
    client: AsyncClient
    url: str
    address: str
    pid: int

    def __init__(self, log: asyncio.StreamReader, echo: bool) -> None:
        self.log = ""
        self._echo = echo
        self._reader = asyncio.create_task(self._read(log))

    async def _read(self, log: asyncio.StreamReader) -> None:
        async for line in log:
            self.log += line.decode()
            if self._echo:
                print(line.decode(), end="", file=sys.stderr)

    async def found(self, pattern: str, count: int = 1) -> Any:
        """Waits for the log's `count`th match."""
        while len(matches := re.findall(pattern, self.log)) < count:
            if self._reader.done():
                raise SystemExit(f"the server ended:\n{self.log[-3000:]}")
            await asyncio.sleep(0.02)
        return matches[count - 1]

    async def engine_pid(self, count: int) -> int:
        return int(await self.found(r"engine ready \(pid (\d+)", count))


@contextlib.asynccontextmanager
async def launched(
    arguments: list[str],
    cache: str | None = None,
    env: dict[str, str] | None = None,
    *,
    echo: bool = False,
    open_files: int = 0,
) -> AsyncIterator[Server]:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "jaxserve", "serve", *arguments, "--host=127.0.0.1", "--port=0", "--grpc-port=0"),
        env=os.environ | (env or {}) | ({"JAX_COMPILATION_CACHE_DIR": cache} if cache else {}),
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
    )
    assert process.stderr
    try:
        if open_files:  # The server takes far longer than this to look at its limit.
            resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (open_files, open_files))
        server = Server(process.stderr, echo)
        address, http = await server.found(r"gRPC on (\S+), HTTP on (\S+)")
        server.client, server.url = AsyncClient(address), f"http://{http}"
        server.address, server.pid = address, process.pid
        async with server.client:
            yield server
    finally:
        if process.returncode is None:
            process.terminate()
        await process.wait()


def spread(values: list[float], digits: int = 0) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
