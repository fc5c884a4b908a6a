"""Binds listening sockets, and explains why an address cannot be bound."""

import errno
import socket

from jaxserve.errors import StartupError

_BACKLOG = 2048


def address(host: str, port: int) -> str:
    """Returns HOST:PORT, with brackets around an IPv6 host."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def bind_all(host: str, port: int) -> list[socket.socket]:
    """Listens on every address that `host` resolves to, as localhost may to two. They all get the same port."""
    sockets: list[socket.socket] = []
    last_error: OSError | None = None
    resolved = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, _, _, _, socket_address in dict.fromkeys(resolved):  # The list may hold duplicates.
        ip, _, *ipv6_fields = socket_address
        try:
            listening_socket = socket.create_server((ip, port, *ipv6_fields), family=family, backlog=_BACKLOG)
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise
            last_error = error  # An address such as ::1 is skipped where IPv6 is off.
            continue
        listening_socket.setblocking(False)
        sockets.append(listening_socket)
        port = listening_socket.getsockname()[1]  # For port 0, this is the one that the kernel picked.
    if last_error and not sockets:
        raise last_error
    return sockets


def check_free(host: str, port: int, flag: str) -> None:
    """Raises a StartupError if the port cannot be bound. gRPC's own failure gives no cause, and logs a page of text."""
    try:
        family, _, _, _, socket_address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(socket_address, family=family).close()
    except OSError as error:
        raise cannot_listen(host, port, flag, error) from None


def cannot_listen(host: str, port: int, flag: str, error: Exception) -> StartupError:
    """Returns the error for a failed bind. `flag` is the flag that set the port."""
    code = getattr(error, "errno", None)
    if code == errno.EADDRINUSE:
        return StartupError(f"port {port} ({flag}) is in use on {host}", f"another {flag}, or stop what listens there")
    problem = f"cannot listen on {address(host, port)} (--host, {flag}): {error}"
    if code == errno.EACCES:
        return StartupError(problem, f"a {flag} from 1024 up")
    return StartupError(problem, "a --host that is an address of this machine")
