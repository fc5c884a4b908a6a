"""Opens the host cache in the memory that the supervisor holds."""

import os

import msgspec

from jaxserve.engine.devices.open import Notify
from jaxserve.engine.kv_cache.host.commands import Kind
from jaxserve.engine.kv_cache.host.copier import Copier
from jaxserve.engine.kv_cache.host.table import BlockTable
from jaxserve.engine.runner.copy_runner import CopyRunner
from jaxserve.engine.runner.pipeline import Pipeline
from jaxserve.engine.warm_up import RUNS_TO_CAPTURE
from jaxserve.errors import StartupError
from jaxserve.ipc.messages import Checksums, Notice, Start
from jaxserve.planning.limits import Limits
from jaxserve_sharding.byte_sizes import format_bytes


def open_host_cache(
    start: Start,
    descriptor: int,
    pipeline: Pipeline,
    limits: Limits,
    dtype: str,
    checksum: Checksums | None,
    notify: Notify,
) -> Copier:
    """Returns this host's copier. A block of its table is one page."""
    device = CopyRunner(pipeline.runners, limits)
    page_bytes = device.entry_bytes(Kind.PAGE)
    smallest_entry = limits.cache.num_groups * page_bytes + device.entry_bytes(Kind.SNAPSHOT)
    file_bytes = os.fstat(descriptor).st_size
    if BlockTable.capacity(file_bytes, page_bytes) * page_bytes < smallest_entry:
        problem = (
            f"--kv-offloading-size gives this host {format_bytes(file_bytes)}, "
            f"and the shortest prefix takes {format_bytes(smallest_entry)}"
        )
        raise StartupError(problem, "a larger size, in GiB")

    identity = msgspec.msgpack.encode((start.model_config, checksum, dtype, repr(limits.cache), page_bytes))
    table = BlockTable(descriptor, page_bytes, identity, writer=start.replica)
    if start.distrust_host_cache:
        table.forget_own()
    notify(Notice(_describe(start, table.num_blocks, limits)))
    if limits.gpu:
        device.warm_up(RUNS_TO_CAPTURE)
    return Copier(table, device, limits)


def _describe(start: Start, num_pages: int, limits: Limits) -> str:
    text = f"the host cache holds {limits.cache.num_tokens(num_pages)} tokens"
    text += f" in {format_bytes(start.config.host_cache_bytes)} of this host's memory"
    if num_pages < limits.num_pages * start.config.data_parallel_size:
        text += "; that is less than the devices hold, so it shortens recoveries, but adds few cache hits"
    if start.distrust_host_cache:
        text += "; what the lost engines stored there is dropped, after two crashes in a row"
    return text
