"""Answers the health probes: /ready, /health, /ping and /live."""

from aiohttp import web

from jaxserve.follower import Follower
from jaxserve.frontend.frontend import Frontend


def health_routes(host: Frontend | Follower) -> list[web.RouteDef]:
    def answer(*, ok: bool) -> web.Response:
        body: dict[str, str] = {"state": host.state}
        if host.cause:
            body["cause"] = host.cause
        return web.json_response(body, status=200 if ok else 503)

    async def ready(_: web.Request) -> web.Response:
        return answer(ok=host.state == "ready")

    async def health(_: web.Request) -> web.Response:
        # Helm charts made for vLLM use this route for liveness, and must not kill a pod that is recovering.
        return answer(ok=host.state in ("ready", "recovering"))

    async def live(_: web.Request) -> web.Response:
        return answer(ok=host.state != "failed")

    return [
        web.get("/ready", ready),
        web.get("/health", health),
        web.route("*", "/ping", health),
        web.get("/live", live),
    ]
