"""Reserves a port for a server that another process will start."""

import socket


def reserve_port(host: str) -> socket.socket:
    """Binds a free port and does not listen on it. It is reserved until the socket is closed.

    Linux gives a bound port to no one who asks for a free one, nor to an outgoing connection. Yet a server that sets
    SO_REUSEADDR, as Python's and gRPC's do, may still listen on it.
    """
    reservation = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((host, 0))
    return reservation
