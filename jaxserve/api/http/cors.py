"""Decides which web pages may call the HTTP APIs: those on loopback, and those that --allowed-origins lists."""

import ipaddress
from collections.abc import Sequence
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from jaxserve.config.settings import Config
from jaxserve_client.errors import NotAllowedError


class Cors:
    """Refuses requests from other origins, answers preflights, and adds the CORS headers."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._origins = {origin.lower().rstrip("/") for origin in config.allowed_origins}

    @web.middleware
    async def check_origin(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuses the request outright. Omitting the headers is not enough: browsers send some POSTs unasked."""
        origin = request.headers.get("Origin")
        if origin is not None and not self._is_allowed(origin):
            advice = "--allowed-origins lists those that may"
            raise NotAllowedError(f"pages from {origin[:200]!a} may not call this server; {advice}")
        if request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers:
            return self._answer_preflight(request)
        return await handler(request)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        origin = request.headers.get("Origin", "")
        response.headers["Vary"] = "Origin"
        if not origin or not self._is_allowed(origin):
            return
        response.headers["Access-Control-Allow-Origin"] = "*" if "*" in self._origins else origin
        response.headers["Access-Control-Expose-Headers"] = "X-Request-Id, Retry-After"
        if self._config.allow_credentials:
            response.headers["Access-Control-Allow-Credentials"] = "true"

    def _is_allowed(self, origin: str) -> bool:
        if not origin.isascii():
            return False
        return "*" in self._origins or origin.lower() in self._origins or _is_loopback(origin)

    def _answer_preflight(self, request: web.Request) -> web.Response:
        requested_method = request.headers.get("Access-Control-Request-Method", "")
        requested_headers = request.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Max-Age": "600",
            "Access-Control-Allow-Methods": _allow_header(self._config.allowed_methods, requested_method),
            "Access-Control-Allow-Headers": _allow_header(self._config.allowed_headers, requested_headers),
        }
        return web.Response(status=204, headers=headers)


def _allow_header(allowed: Sequence[str], requested: str) -> str:
    """For `*`, returns what was requested, because a browser that sends credentials takes `*` literally."""
    if "*" in allowed and requested.isascii():
        return requested
    return ", ".join(allowed)


def _is_loopback(origin: str) -> bool:
    try:
        host = urlsplit(origin).hostname or ""
        if host == "localhost" or host.endswith(".localhost"):
            return True
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
