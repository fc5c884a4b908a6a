"""Starts each log line about a replica with its index, on a server that has several."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar

from jaxserve.config.settings import Config

_replica: ContextVar[int | None] = ContextVar("replica", default=None)


@contextlib.contextmanager
def logging_as_replica(config: Config, replica: int) -> Iterator[None]:
    """Marks the lines that are logged within the context, and by the tasks that are created within it."""
    token = _replica.set(replica if config.data_parallel_size > 1 else None)
    try:
        yield
    finally:
        _replica.reset(token)


def _add_prefix(record: logging.LogRecord) -> bool:
    replica = _replica.get()
    if replica is not None:
        record.msg = f"replica {replica}: {record.msg}"
        record.fields = getattr(record, "fields", {}) | {"replica": replica}
    return True


logging.getLogger("jaxserve").addFilter(_add_prefix)
