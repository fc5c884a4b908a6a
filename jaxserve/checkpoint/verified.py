"""Makes sure that every engine of a server loads the same weights, though their files can be overwritten."""

import threading

import numpy as np
import xxhash

from jaxserve.checkpoint.held_files import HeldFiles, WeightsChangedError
from jaxserve.checkpoint.open import reopen_tensors
from jaxserve.checkpoint.tensors import TensorSource


class VerifiedTensors:
    """Takes a checksum of each tensor that one engine reads. Every engine of a host reads a tensor in the same slices,
    or not at all if it has been updated.

    The first engine has no checksum to expect, so it goes by the files' sizes and times of modification. Later ones go
    by the content alone, since a file's time can change while its content does not, and the other way round.
    """

    def __init__(self, files: HeldFiles, expected: dict[str, int] | None) -> None:
        self._files = files
        self._expected = expected
        self._tensors: TensorSource | None = None
        self._opening = threading.Lock()
        self._checksums: dict[str, dict[str, int]] = {}  # Of each slice of each tensor.

    def read(self, name: str, index: tuple[slice, ...], out: np.ndarray | None = None) -> np.ndarray:
        try:
            with self._opening:
                self._tensors = self._tensors or reopen_tensors(self._files)
            array = self._tensors.read(name, index, out)
        except Exception:  # A file with other content can fail in any way.
            self._check_stamps()
            raise
        checksum = xxhash.xxh3_64_intdigest(array.ravel().view(np.uint8).data)
        of_slices = self._checksums.setdefault(name, {})
        if of_slices.setdefault(str(index), checksum) != checksum:  # Each device reads a norm again.
            raise self._changed()
        return array

    def verify(self) -> dict[str, int]:
        """Returns the checksums for later engines to expect, or raises WeightsChangedError. Call it after all reads."""
        checksums = {}
        for name, of_slices in sorted(self._checksums.items()):
            checksums[name] = xxhash.xxh3_64_intdigest(repr(sorted(of_slices.items())).encode())
        if self._expected is None:
            self._check_stamps()
            return checksums
        if not checksums.items() <= self._expected.items():
            raise self._changed()
        return self._expected

    def _changed(self) -> WeightsChangedError:
        return WeightsChangedError(self._files.first_modified() or self._files.folder)

    def _check_stamps(self) -> None:
        if modified := self._files.first_modified():
            raise WeightsChangedError(modified) from None
