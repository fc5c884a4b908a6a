"""Addresses to listen on, and what to say when one cannot be had."""

import errno
import socket

from jaxserve.errors import StartupError


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def cannot_listen(host: str, port: int, flag: str, error: Exception) -> StartupError:
    code = getattr(error, "errno", None)
    if code == errno.EADDRINUSE:
        return StartupError(f"port {port} ({flag}) is in use on {host}", f"another {flag}, or stop what listens there")
    fix = "a --host that is an address of this machine" if code != errno.EACCES else f"a {flag} from 1024 up"
    return StartupError(f"cannot listen on {address(host, port)} (--host, {flag}): {error}", fix)


def check_free(host: str, port: int, flag: str) -> None:
    """gRPC's own failure to bind gives no cause, and logs a page of text."""
    try:
        family, _, _, _, where = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(where, family=family).close()
    except OSError as error:
        raise cannot_listen(host, port, flag, error) from None
