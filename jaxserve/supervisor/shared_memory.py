"""Holds the memory of the host cache, so that it outlives every engine."""

import os
import sys

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.planning.host_memory import check_host_cache_fits


class SharedMemory:
    """A file in memory that has no name, so Linux frees it with the last process that has it open, however that ends.

    All engines of a host get the same one. Without --kv-offloading-size there is no file.
    """

    def __init__(self, config: Config) -> None:
        """`config` has its device resolved. Raises `StartupError` if the host cannot hold the cache."""
        self.descriptor: int | None = None
        if not config.host_cache_bytes:
            return
        if sys.platform != "linux":
            raise StartupError("--kv-offloading-size needs Linux", "leave it out")
        check_host_cache_fits(config)
        self.descriptor = os.memfd_create("jaxserve-host-cache")
        os.ftruncate(self.descriptor, config.host_cache_bytes)

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None
