"""Finds the folder under which downloads and compiled programs are kept by default."""

import contextlib
import functools
import os
import stat
import tempfile
from pathlib import Path


def user_cache() -> Path | None:
    """Returns the user's cache folder, or None for a user without a home, as in a container with an arbitrary uid."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if not folder.is_absolute():  # With no HOME and no passwd entry, "~" is not expanded.
        return None
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.path.isdir(folder) else None


@functools.cache
def private_temporary_folder() -> Path:
    """Returns a folder that only this user can enter. It is the same at every start, unless its name is taken."""
    folder = Path(tempfile.gettempdir(), f"jaxserve-{os.geteuid()}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    status = folder.lstat()
    is_own_folder = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
    is_open_to_others = status.st_mode & 0o077
    if is_own_folder and not is_open_to_others:
        return folder
    return Path(tempfile.mkdtemp(prefix="jaxserve-"))
