"""Holds the memory of the host cache, so that it outlives every engine."""

import logging
import os
import sys
import threading

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.planning.host_memory import check_host_cache_fits

log = logging.getLogger("jaxserve")

_ALLOCATION_BYTES = 16 * 2**20  # The engines' writes wait for each of these.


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
        arguments = os.dup(self.descriptor), config.host_cache_bytes
        threading.Thread(target=self._allocate, args=arguments, name="host-cache-allocate", daemon=True).start()

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None

    def _allocate(self, descriptor: int, num_bytes: int) -> None:
        """Takes the memory while the engine starts. A write to memory that Linux has yet to find is far slower."""
        try:
            for offset in range(0, num_bytes, _ALLOCATION_BYTES):
                if self.descriptor is None:
                    return
                os.posix_fallocate(descriptor, offset, min(_ALLOCATION_BYTES, num_bytes - offset))
            log.info("the host cache's memory is allocated")
        except OSError as error:
            log.warning("the host cache's memory could not all be allocated, so it may hold less: %s", error)
        finally:
            os.close(descriptor)
