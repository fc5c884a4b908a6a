"""Decides which web pages may call the HTTP API: those on loopback, and those that --allowed-origins lists."""

import contextlib
import ipaddress
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from jaxserve.config.settings import Config
from jaxserve_client.errors import NotAllowedError


def check_origins(app: web.Application, config: Config) -> None:
    """A browser sends some POSTs without asking first, so leaving out the CORS headers would not keep a page out."""
    listed = {origin.lower().rstrip("/") for origin in config.allowed_origins}

    def is_allowed(origin: str) -> bool:
        return origin.isascii() and ("*" in listed or origin.lower() in listed or _is_loopback(origin))

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        origin = request.headers.get("Origin")
        if origin is not None and not is_allowed(origin):
            advice = "--allowed-origins lists those that may"
            raise NotAllowedError(f"pages from {origin[:200]!a} may not call this server; {advice}")
        if request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers:
            return _answer_preflight(request, config)
        return await handler(request)

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        origin = request.headers.get("Origin", "")
        response.headers["Vary"] = "Origin"
        if origin and is_allowed(origin):
            response.headers["Access-Control-Allow-Origin"] = "*" if "*" in listed else origin
            response.headers["Access-Control-Expose-Headers"] = "X-Request-Id, Retry-After"
            if config.allow_credentials:
                response.headers["Access-Control-Allow-Credentials"] = "true"

    app.middlewares.append(check)
    app.on_response_prepare.append(add_headers)


def _is_loopback(origin: str) -> bool:
    with contextlib.suppress(ValueError):
        host = urlsplit(origin).hostname or ""
        return host == "localhost" or host.endswith(".localhost") or ipaddress.ip_address(host).is_loopback
    return False


def _answer_preflight(request: web.Request, config: Config) -> web.Response:
    headers = {"Access-Control-Max-Age": "600"}
    for answer, question, allowed in (
        ("Methods", "Method", config.allowed_methods),
        ("Headers", "Headers", config.allowed_headers),
    ):
        # A browser takes a star literally when credentials are sent, so what it asked for is repeated.
        asked = request.headers.get(f"Access-Control-Request-{question}", "")
        headers[f"Access-Control-Allow-{answer}"] = asked if "*" in allowed and asked.isascii() else ", ".join(allowed)
    return web.Response(status=204, headers=headers)
