"""Makes sure that every engine of a server loads the same weights, though their files can be overwritten."""

import zlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from jaxserve.checkpoint.held_files import HeldFiles, WeightsChangedError
from jaxserve.checkpoint.open import reopen_tensors
from jaxserve.checkpoint.tensors import TensorSource

_NUM_THREADS = 4  # So many checksum threads keep up with the one thread that reads.
_MAX_PENDING_BYTES = 2**26


class VerifiedTensors:
    """Takes a checksum of all that one engine reads. Every engine of a host makes the same reads in the same order.

    The first engine has no checksum to expect, so it goes by the files' sizes and times of modification. Later ones go
    by the content alone, since a file's time can change while its content does not, and the other way round.
    """

    def __init__(self, files: HeldFiles, expected: int | None) -> None:
        self._files = files
        self._expected = expected
        self._tensors: TensorSource | None = None
        self._threads = ThreadPoolExecutor(_NUM_THREADS)
        self._pending: deque[tuple[Future[int], int]] = deque()  # The checksum of each read, and its bytes.
        self._checksum = 0

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        try:
            self._tensors = self._tensors or reopen_tensors(self._files)
            array = self._tensors.read(name, index)
        except Exception:  # A file with other content can fail in any way.
            self._check_stamps()
            raise
        raw_bytes = array.ravel().view(np.uint8)
        self._pending.append((self._threads.submit(zlib.crc32, raw_bytes.data), len(raw_bytes)))
        while sum(size for _, size in self._pending) > _MAX_PENDING_BYTES:
            self._add_oldest()
        return array

    def verify(self) -> int:
        """Returns the checksum for later engines to expect, or raises WeightsChangedError. Call it after all reads."""
        while self._pending:
            self._add_oldest()
        self._threads.shutdown()
        if self._expected is None:
            self._check_stamps()
        elif self._checksum != self._expected:
            raise WeightsChangedError(self._files.first_modified() or self._files.folder)
        return self._checksum

    def _add_oldest(self) -> None:
        job, _ = self._pending.popleft()
        self._checksum = zlib.crc32(job.result().to_bytes(4), self._checksum)

    def _check_stamps(self) -> None:
        if modified := self._files.first_modified():
            raise WeightsChangedError(modified) from None
