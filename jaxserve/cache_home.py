"""Finds the folder under which downloads and compiled programs are kept by default."""

import contextlib
import functools
import os
import stat
import tempfile
from pathlib import Path


def user_cache() -> Path | None:
    """The user's own cache folder. It is None for a user without a home, as in a container with an arbitrary uid."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if not folder.is_absolute():  # With no HOME and no passwd entry, the "~" stays.
        return None
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.path.isdir(folder) else None


@functools.cache
def private_temporary_folder() -> Path:
    """A folder that only this user can enter. It is the same at every start, unless someone else has taken its name."""
    folder = Path(tempfile.gettempdir(), f"jaxserve-{os.geteuid()}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    status = folder.lstat()
    if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077:
        return folder
    return Path(tempfile.mkdtemp(prefix="jaxserve-"))
