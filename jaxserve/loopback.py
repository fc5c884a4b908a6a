"""Tells whether a host name or address can be reached only from this machine."""

import ipaddress
import socket


def resolves_to_loopback(host: str) -> bool:
    """Returns whether every address of `host` is a loopback address.

    It asks the resolver, so it suits only names from the server's own settings. A name that a client sends, such as
    a CORS origin, could be made to resolve to loopback by whoever owns it.
    """
    try:
        addresses = [sockaddr[0] for *_, sockaddr in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(address).is_loopback for address in addresses)
