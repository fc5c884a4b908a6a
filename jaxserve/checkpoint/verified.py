"""Makes sure that every engine of a server loads the same weights, though their files can be overwritten."""

import threading

import numpy as np
import xxhash

from jaxserve.checkpoint.held_files import HeldFiles, WeightsChangedError
from jaxserve.checkpoint.open import reopen_tensors
from jaxserve.checkpoint.tensors import TensorSource


class VerifiedTensors:
    """Takes a checksum of all that one engine reads. Every engine of a host makes the same reads, in any order.

    The first engine has no checksum to expect, so it goes by the files' sizes and times of modification. Later ones go
    by the content alone, since a file's time can change while its content does not, and the other way round.
    """

    def __init__(self, files: HeldFiles, expected: int | None) -> None:
        self._files = files
        self._expected = expected
        self._tensors: TensorSource | None = None
        self._opening = threading.Lock()
        self._checksums: dict[str, int] = {}  # Of each read.

    def read(self, name: str, index: tuple[slice, ...], out: np.ndarray | None = None) -> np.ndarray:
        try:
            with self._opening:
                self._tensors = self._tensors or reopen_tensors(self._files)
            array = self._tensors.read(name, index, out)
        except Exception:  # A file with other content can fail in any way.
            self._check_stamps()
            raise
        checksum = xxhash.xxh3_64_intdigest(array.ravel().view(np.uint8).data)
        if self._checksums.setdefault(f"{name} {index}", checksum) != checksum:  # Each device reads a norm again.
            raise self._changed()
        return array

    def verify(self) -> int:
        """Returns the checksum for later engines to expect, or raises WeightsChangedError. Call it after all reads."""
        checksum = xxhash.xxh3_64_intdigest(repr(sorted(self._checksums.items())).encode())
        if self._expected is None:
            self._check_stamps()
        elif checksum != self._expected:
            raise self._changed()
        return checksum

    def _changed(self) -> WeightsChangedError:
        return WeightsChangedError(self._files.first_modified() or self._files.folder)

    def _check_stamps(self) -> None:
        if modified := self._files.first_modified():
            raise WeightsChangedError(modified) from None
