"""Shares the process's file descriptors, so that connections never take those that a recovery needs."""

import resource

IDLE_SECONDS = 75  # Longer than the 60 s for which most load balancers keep an idle connection.
HANDSHAKE_SECONDS = 20
MAX_HEADER_BYTES = 2**16


def max_http_connections() -> int:
    return _descriptors() * 5 // 8


def max_grpc_connections() -> int:
    """A gRPC connection carries many calls, so it needs fewer. With HTTP's share, a quarter is left free."""
    return _descriptors() // 8


def _descriptors() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 2**24 if limit == resource.RLIM_INFINITY else min(limit, 2**24)
