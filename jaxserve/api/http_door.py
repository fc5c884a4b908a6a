"""The HTTP door: health, liveness and the list of models."""

import contextlib
import time
from collections.abc import AsyncIterator

from aiohttp import web

from jaxserve.api.listening import cannot_listen
from jaxserve.frontend.frontend import Frontend
from jaxserve_client.errors import UnavailableError


class _Routes:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._created = int(time.time())

    async def health(self, _: web.Request) -> web.Response:
        return self._state(ok=self._frontend.state == "ready")

    async def live(self, _: web.Request) -> web.Response:
        return self._state(ok=self._frontend.state != "failed")

    async def models(self, _: web.Request) -> web.Response:
        try:
            info = self._frontend.model_info()
        except UnavailableError as error:
            body = {"message": str(error), "type": "ServiceUnavailableError", "param": None, "code": 503}
            return web.json_response({"error": body}, status=503)
        about = {
            "object": "model",
            "created": self._created,
            "owned_by": "jaxserve",
            "root": self._frontend.config.model,
            "parent": None,
            "max_model_len": info.max_model_len,
        }
        return web.json_response({"object": "list", "data": [{"id": name, **about} for name in info.names]})

    def _state(self, *, ok: bool) -> web.Response:
        cause = {"cause": self._frontend.failure} if self._frontend.failure else {}
        return web.json_response({"state": self._frontend.state, **cause}, status=200 if ok else 503)


@contextlib.asynccontextmanager
async def open_http(frontend: Frontend, host: str, port: int) -> AsyncIterator[int]:
    """Listens until the block is left. Gives the port."""
    routes, app = _Routes(frontend), web.Application()
    app.add_routes(
        [web.get("/health", routes.health), web.get("/live", routes.live), web.get("/v1/models", routes.models)]
    )
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except (OSError, UnicodeError) as error:
            raise cannot_listen(host, port, "--port", error) from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
