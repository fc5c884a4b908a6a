"""Keeps a shared library in a cache, and loads it only if it is whole and no other user could have written it.

The dynamic loader maps a library without checking its length, so one that was cut short ends the process with SIGBUS.
A stored library therefore ends in a digest of its name and its code, which the dynamic loader ignores.
"""

import ctypes
import hashlib
import os
import stat
import tempfile
from pathlib import Path

_DIGEST_BYTES = 32


def store(code: bytes, path: Path) -> None:
    """Replaces the file whole, because engines that start together may each store one while another loads it."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, 0o755)
            file.write(code + _digest(path, code))
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def load(path: Path) -> ctypes.CDLL | None:
    """Returns None if the library is absent, damaged, not to be trusted, or needs a newer C++ runtime."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # It could be a pipe.
    except OSError:
        return None
    try:
        if _is_trusted(os.fstat(descriptor)) and _is_whole(descriptor, path):
            # It is loaded by its descriptor, since whoever can write the folder could swap the file after the checks.
            # The descriptor stays open, or a later library with the same number would be mistaken for this one.
            return ctypes.CDLL(f"/dev/fd/{descriptor}")
    except OSError:
        pass
    os.close(descriptor)
    return None


def _is_trusted(status: os.stat_result) -> bool:
    others_may_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISREG(status.st_mode) and status.st_uid in (0, os.geteuid()) and not others_may_write


def _is_whole(descriptor: int, path: Path) -> bool:
    with open(descriptor, "rb", closefd=False) as file:
        content = file.read()
    return content[-_DIGEST_BYTES:] == _digest(path, content[:-_DIGEST_BYTES])


def _digest(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()
