"""Opens the leader's control port, and reserves ports on which another process will listen."""

import errno
import socket

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError


def listen_for_followers(config: Config) -> socket.socket:
    """Listens on `--master-addr` and `--master-port`, and on no other address."""
    host = config.master_addr
    port = config.master_port
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, socket_address = min(candidates)  # IPv4 sorts first.
        return socket.create_server(socket_address, family=family)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            fix = "another --master-port; or if this is not the first host, its own --node-rank"
            raise StartupError(f"port {port} (--master-port) is in use on {host}", fix) from None
        fix = "an address of this machine; or if this is not the first host, its own --node-rank"
        raise StartupError(f"rank 0 cannot listen on --master-addr {host}, port {port}: {error}", fix) from None


def reserve_port(host: str) -> socket.socket:
    """Binds a free port and does not listen on it. It is reserved until the socket is closed.

    Linux gives a bound port to no one who asks for a free one, nor to an outgoing connection. Yet a server that sets
    SO_REUSEADDR, as Python's and gRPC's do, may still listen on it.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    reservation = socket.socket(family)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((host, 0))
    return reservation
