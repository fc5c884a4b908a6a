"""Lifts the limit on open files, whose usual 1024 is fewer connections than a server's queue has places."""

import contextlib
import resource


def allow_many_open_files() -> None:
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
