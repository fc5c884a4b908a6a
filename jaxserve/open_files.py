"""Raises the limit on open files. The usual 1024 allows fewer connections than a server's queue has places."""

import contextlib
import resource


def allow_many_open_files() -> None:
    """Raises the soft limit to the hard limit, where the system allows it."""
    with contextlib.suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
