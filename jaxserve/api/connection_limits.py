"""Sets the limits on connections, so that they never use up the file descriptors that an engine restart needs."""

import resource

from jaxserve.checkpoint.held_files import count_held_files

IDLE_SECONDS = 75  # This is longer than the 60 s for which most load balancers keep an idle connection.
HANDSHAKE_SECONDS = 20
MAX_HEADER_BYTES = 2**16
_MIN_HTTP_CONNECTIONS = 16
_MAX_DESCRIPTORS = 2**24


def max_http_connections() -> int:
    """HTTP gets five eighths of the descriptors, less the weight files that the server keeps open."""
    share = _descriptor_limit() * 5 // 8
    return max(share - count_held_files(), _MIN_HTTP_CONNECTIONS)


def max_grpc_connections() -> int:
    """gRPC gets an eighth, since one connection carries many calls. That leaves a quarter free."""
    return _descriptor_limit() // 8


def _descriptor_limit() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return _MAX_DESCRIPTORS
    return min(limit, _MAX_DESCRIPTORS)
