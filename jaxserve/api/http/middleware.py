"""Does what every HTTP request needs, whatever its route: its report, error responses, the API key and the id."""

import uuid
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from jaxserve.api.auth import ApiKeys
from jaxserve.api.http.caller import caller_of
from jaxserve.api.http.errors import ErrorFormat, error_response
from jaxserve.frontend.frontend import Frontend
from jaxserve.frontend.reporting.request_record import RequestRecord

_PROBE_PATHS = ("/ready", "/health", "/ping", "/live", "/metrics")  # They need no API key.
_CLIENT_LEFT = 499  # nginx's status for a request whose client has disconnected.


class CommonMiddleware:
    """The middleware and hooks that `open_http` installs around all routes."""

    def __init__(self, frontend: Frontend, error_format: Callable[[str], ErrorFormat]) -> None:
        """`error_format` gives the format of errors for a path."""
        self._frontend = frontend
        self._error_format = error_format
        self._keys = ApiKeys(frontend.config.api_key)
        under_root_path = [frontend.config.root_path + path for path in _PROBE_PATHS]
        self._probe_paths = {*_PROBE_PATHS, *under_root_path}

    @web.middleware
    async def handle_errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Turns an exception into an error response, and has the request reported, however it ends."""
        record = caller_of(request).record
        record.is_probe = self._is_probe(request)
        record.status = str(_CLIENT_LEFT)  # This stays if the handler is cancelled.
        with self._frontend.reporter.reporting(record):
            try:
                response = await handler(request)
            except ConnectionError:
                response = web.Response(status=_CLIENT_LEFT)
            except Exception as error:
                record.error = error
                response = error_response(error, self._error_format(request.path))
            record.status = str(response.status)
            return response

    def refuse_malformed(self, error: Exception) -> web.Response:
        """Answers a request that is not valid HTTP, and so never reaches the middleware."""
        request_id = uuid.uuid4().hex
        response = error_response(error, self._error_format("/"))
        response.headers["X-Request-Id"] = request_id
        record = RequestRecord(request_id, "malformed HTTP", status=str(response.status), error=error)
        self._frontend.reporter.report(record)
        return response

    @web.middleware
    async def check_api_key(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._is_probe(request):
            caller_of(request).api_key = self._keys.check(
                request.headers.get("Authorization"), request.headers.get("X-Api-Key")
            )
        return await handler(request)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers["X-Request-Id"] = caller_of(request).request_id
        if "anthropic-version" in request.headers:  # Anthropic's clients look for the id under this name.
            response.headers["Request-Id"] = caller_of(request).request_id
        if self._frontend.state == "draining":  # Closing lets the client's next request go to another server.
            response.headers["Connection"] = "close"
            response.force_close()

    def _is_probe(self, request: web.Request) -> bool:
        return request.path.removesuffix("/") in self._probe_paths
