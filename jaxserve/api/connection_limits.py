"""Shares the process's file descriptors, so that connections never take those that a recovery needs."""

import resource

from jaxserve.checkpoint.held_files import count_held_files

IDLE_SECONDS = 75  # Longer than the 60 s for which most load balancers keep an idle connection.
HANDSHAKE_SECONDS = 20
MAX_HEADER_BYTES = 2**16
_FEWEST_CONNECTIONS = 16


def max_http_connections() -> int:
    """The files of weights that the server keeps open come out of this share."""
    return max(_descriptors() * 5 // 8 - count_held_files(), _FEWEST_CONNECTIONS)


def max_grpc_connections() -> int:
    """A gRPC connection carries many calls, so it needs fewer. With HTTP's share, a quarter is left free."""
    return _descriptors() // 8


def _descriptors() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 2**24 if limit == resource.RLIM_INFINITY else min(limit, 2**24)
