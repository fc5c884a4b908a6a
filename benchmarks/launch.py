"""Runs a real server on loopback for the benchmarks, and formats their figures."""

import asyncio
import contextlib
import os
import re
import resource
import statistics
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from server_process import ServerProcess

from jaxserve import AsyncClient

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORES = len(os.sched_getaffinity(0))

_POLL_SECONDS = 0.02
_Item = TypeVar("_Item")


class BenchmarkServer(ServerProcess):
    """A server with an asyncio client. `launched` sets these attributes once it is ready."""

    client: AsyncClient
    url: str  # Of the HTTP port.
    address: str  # Of the gRPC port.

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Polls `condition`. If the server ends first, the benchmark exits with the end of the log."""
        while not condition():
            if self.ended:
                raise SystemExit(f"the server ended:\n{self.log[-3000:]}")
            await asyncio.sleep(_POLL_SECONDS)

    async def wait_for_log(self, pattern: str, count: int = 1) -> Any:
        """Waits for the log's `count`th match, and returns it as `re.findall` does."""
        await self.wait_until(lambda: len(re.findall(pattern, self.log)) >= count)
        return re.findall(pattern, self.log)[count - 1]

    async def engine_pid(self, count: int) -> int:
        """Waits for the `count`th engine to become ready, and returns its process id."""
        await self.wait_until(lambda: len(self.engine_pids()) >= count)
        return self.engine_pids()[count - 1]

    async def wait_for_host_cache(self) -> None:
        """Waits until the memory of the host cache is allocated, if there is one."""
        if "the host cache holds" in self.log:
            await self.wait_for_log("the host cache's memory is allocated")

    async def metric(self, name: str) -> list[float]:
        """Returns the value of each of a metric's series, which go by replica."""
        async with aiohttp.request("GET", f"{self.url}/metrics") as reply:
            families = text_string_to_metric_families(await reply.text())
        return [sample.value for family in families for sample in family.samples if sample.name == name]

    async def total(self, name: str) -> float:
        """Returns a metric's sum over all replicas."""
        return sum(await self.metric(name))

    async def busiest_engine_pid(self) -> int:
        running = await self.metric("vllm:num_requests_running")
        if len(running) == 1:
            return self.engine_pids()[-1]
        return self.replica_pid(running.index(max(running)))


@contextlib.asynccontextmanager
async def launched(
    arguments: list[str],
    cache: str | None = None,
    env: dict[str, str] | None = None,
    *,
    echo: bool = False,
    open_files: int = 0,
) -> AsyncIterator[BenchmarkServer]:
    """Runs a server for the length of the block, and then drains it.

    `cache` is its compile cache, `echo` copies its log to stderr, and `open_files` lowers its limit on those.
    """
    environment = os.environ | (env or {})
    if cache:
        environment["JAX_COMPILATION_CACHE_DIR"] = cache
    listening = ["--host=127.0.0.1", "--port=0", "--grpc-port=0"]
    with tempfile.TemporaryDirectory() as folder:
        server = BenchmarkServer([*arguments, *listening], Path(folder, "log"), env=environment)
        echo_task = asyncio.create_task(_echo_log(server)) if echo else None
        try:
            if open_files:  # The server takes far longer than this to look at its limit.
                resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (open_files, open_files))
            await server.wait_until(lambda: server.is_ready)
            server.address, http_address = server.addresses()
            server.url = f"http://{http_address}"
            server.client = AsyncClient(server.address)
            async with server.client:
                yield server
        finally:
            server.process.terminate()
            await asyncio.to_thread(server.process.wait)
            if echo_task:
                await echo_task


async def _echo_log(server: ServerProcess) -> None:
    """Copies the log to stderr until the server has ended."""
    with server.log_path.open(errors="replace") as log:
        while not server.ended:
            sys.stderr.write(log.read())
            await asyncio.sleep(0.2)
        sys.stderr.write(log.read())


def spread(values: list[float], digits: int = 0) -> str:
    """Formats the median, with the range in brackets."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    """Divides the figures of each round by each other, so that the machine's drift cancels."""
    return [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]


def alternating(items: Iterable[_Item], round_index: int) -> list[_Item]:
    """Returns the items reversed in every other round, so that none of them always runs first."""
    return list(items) if round_index % 2 else list(items)[::-1]


def print_header(*columns: str) -> None:
    """Starts a Markdown table."""
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
