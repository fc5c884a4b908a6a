"""Keeps machine code in files, and reads one back only if it is whole and no other user could have written it.

A stored file ends in a digest of its name and its content. So damage is found, and so is one file in another's place.
"""

import hashlib
import os
import stat
import tempfile
from pathlib import Path

import jax

_DIGEST_BYTES = 32


def cache_folder(name: str) -> Path | None:
    """Returns the path of a folder within JAX's compile cache, or None unless that is on a local disk."""
    cache = jax.config.jax_compilation_cache_dir
    if not cache or "://" in cache:
        return None
    return Path(cache, name).absolute()


def write(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Replaces the file whole, because engines that start together may each write one while another reads it."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(content)
            file.write(_digest(path, content))
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def read(path: Path) -> bytes | None:
    """Returns what `write` stored, or None if the file is absent, damaged or not to be trusted."""
    opened = open_checked(path)
    if opened is None:
        return None
    descriptor, content = opened
    os.close(descriptor)
    return content


def open_checked(path: Path) -> tuple[int, bytes] | None:
    """Does as `read`, and also returns the descriptor of the file that was checked. The caller must close it."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # It could be a pipe.
    except OSError:
        return None
    try:
        if _is_trusted(os.fstat(descriptor)):
            with open(descriptor, "rb", closefd=False) as file:
                stored = file.read()
            content = stored[:-_DIGEST_BYTES]
            if stored[-_DIGEST_BYTES:] == _digest(path, content):
                return descriptor, content
    except OSError:
        pass
    os.close(descriptor)
    return None


def _is_trusted(status: os.stat_result) -> bool:
    others_may_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISREG(status.st_mode) and status.st_uid in (0, os.geteuid()) and not others_may_write


def _digest(path: Path, content: bytes) -> bytes:
    digest = hashlib.sha256(path.name.encode())
    digest.update(content)
    return digest.digest()
