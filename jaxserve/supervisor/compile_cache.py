"""Decides where engines keep their compiled programs, and whether they may add to them."""

import functools
import logging
import os
import tempfile
from pathlib import Path

from jaxserve.cache_home import private_temporary_folder, user_cache

log = logging.getLogger("jaxserve")

_WRITE_EVERY_PROGRAM = {
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
}
_WRITE_NOTHING = {
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "inf",
    "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "none",  # XLA fails a GPU compile if it cannot save what it has tuned.
}


def compile_cache_variables() -> dict[str, str]:
    """The variables that tell JAX of the cache. One that is read-only or on a full disk is still read."""
    folder = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if folder is None:
        folder = _default_folder()
    writable = not folder or "://" in folder or _is_writable(folder)
    return {"JAX_COMPILATION_CACHE_DIR": folder} | (_WRITE_EVERY_PROGRAM if writable else _WRITE_NOTHING)


def _default_folder() -> str:
    """The cache holds machine code, so other users cannot add to a new one, whatever the umask."""
    if home := user_cache():
        folder = home / "jaxserve" / "compiled"
        try:
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)
            return str(folder)
        except OSError:
            pass
    try:
        folder = private_temporary_folder() / "compiled"
    except OSError as error:
        _warn_once(f"every start will compile, since no folder can be written ({error})")
        return ""
    _warn_once(f"this user has no cache folder to write to, so compiled programs are kept in {folder}")
    return str(folder)


def _is_writable(folder: str) -> bool:
    try:
        Path(folder).mkdir(mode=0o755, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(bytes(4096))
    except OSError as error:
        _warn_once(f"{folder} cannot be written ({error.strerror}), so what it lacks is compiled at every start")
        return False
    return True


@functools.cache
def _warn_once(text: str) -> None:
    log.warning("%s; JAX_COMPILATION_CACHE_DIR names another compile cache", text)
