"""The routes that say how a host is. They are all that a host other than rank 0 answers."""

from aiohttp import web

from jaxserve.api.http.openai.errors import error_response
from jaxserve.follower import Follower
from jaxserve.frontend.frontend import Frontend
from jaxserve_client import UnavailableError


def probe_routes(host: Frontend | Follower) -> list[web.RouteDef]:
    def answer(*, ok: bool) -> web.Response:
        cause = {"cause": host.cause} if host.cause else {}
        return web.json_response({"state": host.state, **cause}, status=200 if ok else 503)

    async def ready(_: web.Request) -> web.Response:
        return answer(ok=host.state == "ready")

    async def health(_: web.Request) -> web.Response:
        """Charts that were made for vLLM use this for liveness, and must not kill a pod that is recovering."""
        return answer(ok=host.state in ("ready", "recovering"))

    async def live(_: web.Request) -> web.Response:
        return answer(ok=host.state != "failed")

    return [
        web.get("/ready", ready),
        web.get("/health", health),
        web.route("*", "/ping", health),
        web.get("/live", live),
    ]


def with_trailing_slashes(routes: list[web.RouteDef]) -> list[web.RouteDef]:
    """A redirect would not do, since many clients do not follow one for a POST."""
    return [*routes, *(web.route(route.method, f"{route.path}/", route.handler) for route in routes)]


def follower_app(follower: Follower) -> web.Application:
    async def elsewhere(_: web.Request) -> web.Response:
        return error_response(UnavailableError(f"this is rank {follower.config.node_rank}; send requests to rank 0"))

    app = web.Application()
    app.add_routes([*with_trailing_slashes(probe_routes(follower)), web.route("*", "/{route:.*}", elsewhere)])
    return app
