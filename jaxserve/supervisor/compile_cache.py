"""Decides where engines keep their compiled programs, and whether they may add to them."""

import contextlib
import functools
import logging
import os
import tempfile
from pathlib import Path

from jaxserve.cache_home import private_temporary_folder, user_cache

log = logging.getLogger("jaxserve")

_FOLDER_MODE = 0o755  # The cache holds machine code, so other users must not add to it, whatever the umask.
_WRITE_EVERY_PROGRAM = {
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
}
_WRITE_NOTHING = {
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "inf",
    # XLA fails a GPU compile if it cannot save its autotuning results.
    "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "none",
}


def compile_cache_variables() -> dict[str, str]:
    """Returns the variables that set up JAX's compile cache. One that is read-only or on a full disk is still read."""
    folder = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if folder is None:
        folder = _default_folder()
    variables = {"JAX_COMPILATION_CACHE_DIR": folder}
    is_local_folder = folder and "://" not in folder
    if is_local_folder and not _is_writable(folder):
        return variables | _WRITE_NOTHING
    return variables | _WRITE_EVERY_PROGRAM


def _default_folder() -> str:
    """Returns a folder in the user's cache, or else a temporary one, or else "", which turns the cache off."""
    cache_home = user_cache()
    if cache_home:
        folder = cache_home / "jaxserve" / "compiled"
        with contextlib.suppress(OSError):
            folder.mkdir(mode=_FOLDER_MODE, parents=True, exist_ok=True)
            return str(folder)
    try:
        folder = private_temporary_folder() / "compiled"
    except OSError as error:
        _warn_once(f"every start will compile, since no folder can be written ({error})")
        return ""
    _warn_once(f"this user has no cache folder to write to, so compiled programs are kept in {folder}")
    return str(folder)


def _is_writable(folder: str) -> bool:
    """Writes a real block, so that a full disk is found too."""
    try:
        Path(folder).mkdir(mode=_FOLDER_MODE, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(bytes(4096))
    except OSError as error:
        _warn_once(f"{folder} cannot be written ({error.strerror}), so what it lacks is compiled at every start")
        return False
    return True


@functools.cache
def _warn_once(text: str) -> None:
    log.warning("%s; JAX_COMPILATION_CACHE_DIR names another compile cache", text)
