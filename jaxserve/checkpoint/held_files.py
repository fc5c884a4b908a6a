"""Keeps a checkpoint's weight files open, so that they can still be read after they are renamed or removed."""

import errno
import os
import resource
import weakref
from collections.abc import Sequence
from pathlib import Path

from jaxserve.checkpoint.files import damaged
from jaxserve.errors import StartupError
from jaxserve.ipc.messages import FileStamp

_RESERVED_DESCRIPTORS = 1024  # The usual soft limit, which the rest of the process should keep for itself.


class WeightsChangedError(StartupError):
    """A file of weights was overwritten in place, so the model that the server started with is gone."""

    def __init__(self, path: Path) -> None:
        problem = f"{path} was overwritten after the server had opened it"
        problem += ", so its weights are no longer those of the start"
        fix = "start the server again; to update a running server's files, rename new ones over them"
        super().__init__(problem, fix)


class HeldFiles:
    """Owns a descriptor for each file, until it is closed or collected."""

    def __init__(self, folder: Path, stamps: Sequence[FileStamp], descriptors: Sequence[int]) -> None:
        self.folder = folder
        self.stamps = list(stamps)
        self.descriptors = {stamp.name: descriptor for stamp, descriptor in zip(stamps, descriptors, strict=True)}
        self.close = weakref.finalize(self, _close_all, list(descriptors))
        _HELD.add(self)

    def path(self, name: str) -> str:
        """Returns a path that leads to the open file, for libraries that take no descriptor."""
        return f"/dev/fd/{self.descriptors[name]}"

    def first_modified(self) -> Path | None:
        """Returns a file whose size or time of modification has changed. A rename or a removal changes neither."""
        for stamp in self.stamps:
            try:
                modified = _stamp(stamp.name, self.descriptors[stamp.name]) != stamp
            except OSError:  # A network file system does not keep a file that another machine has removed.
                modified = True
            if modified:
                return self.folder / stamp.name
        return None


_HELD: weakref.WeakSet[HeldFiles] = weakref.WeakSet()


def count_held_files() -> int:
    """Returns how many descriptors this process holds for weights."""
    return sum(len(files.descriptors) for files in list(_HELD) if files.close.alive)


def hold(folder: Path, names: Sequence[str]) -> HeldFiles:
    """Opens these files of the folder, following symbolic links."""
    _raise_descriptor_limit(len(names) + _RESERVED_DESCRIPTORS)
    descriptors: list[int] = []
    for name in names:
        try:
            descriptors.append(os.open(folder / name, os.O_RDONLY))
        except OSError as error:
            _close_all(descriptors)
            if error.errno == errno.EMFILE:
                limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
                problem = f"{folder} has {len(names)} files of weights to keep open, and the limit is {limit} in all"
                raise StartupError(problem, "a higher ulimit -n") from None
            raise damaged(folder / name, error) from None
    stamps = [_stamp(name, descriptor) for name, descriptor in zip(names, descriptors, strict=True)]
    return HeldFiles(folder, stamps, descriptors)


def _stamp(name: str, descriptor: int) -> FileStamp:
    status = os.fstat(descriptor)
    return FileStamp(name, status.st_size, status.st_mtime_ns)


def _raise_descriptor_limit(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY:
        count = min(count, hard)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))


def _close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
