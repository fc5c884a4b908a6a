"""Lets pages from other origins call the HTTP door, as far as the --allowed-* flags say."""

from aiohttp import web
from aiohttp.typedefs import Handler

from jaxserve.config import Config


def allow_cross_origin(app: web.Application, config: Config) -> None:
    @web.middleware
    async def preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "OPTIONS" or "Access-Control-Request-Method" not in request.headers:
            return await handler(request)
        headers = {"Access-Control-Max-Age": "600"}
        for answer, question, allowed in (
            ("Methods", "Method", config.allowed_methods),
            ("Headers", "Headers", config.allowed_headers),
        ):
            # A browser takes a star literally when credentials are sent, so what it asked for is repeated.
            asked = request.headers.get(f"Access-Control-Request-{question}", "")
            headers[f"Access-Control-Allow-{answer}"] = (
                asked if "*" in allowed and asked.isascii() else ", ".join(allowed)
            )
        return web.Response(status=204, headers=headers)

    async def mark(request: web.Request, response: web.StreamResponse) -> None:
        origin, anyone = request.headers.get("Origin", ""), "*" in config.allowed_origins
        response.headers["Vary"] = "Origin"
        if origin and origin.isascii() and (anyone or origin in config.allowed_origins):
            response.headers["Access-Control-Allow-Origin"] = "*" if anyone and not config.allow_credentials else origin
            response.headers["Access-Control-Expose-Headers"] = "X-Request-Id, Retry-After"
            if config.allow_credentials:
                response.headers["Access-Control-Allow-Credentials"] = "true"

    app.middlewares.append(preflight)
    app.on_response_prepare.append(mark)
