"""Errors in OpenAI's shape."""

import http
import logging
import math
from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong, PayloadEncodingError

from jaxserve.api.connection_limits import MAX_HEADER_BYTES
from jaxserve_client import errors
from jaxserve_client.wire import MAX_MESSAGE_BYTES

log = logging.getLogger("jaxserve")

_STATUSES: dict[type[Exception], int] = {
    errors.InvalidRequestError: 400,
    errors.AuthenticationError: 401,
    errors.NotAllowedError: 403,
    errors.ModelNotFoundError: 404,
    errors.OverloadedError: 503,
    errors.UnavailableError: 503,
    errors.InternalError: 500,
}
_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError", 503: "ServiceUnavailableError"}


def _status_and_message(error: Exception) -> tuple[int, str]:
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        return 413, f"the body may have {MAX_MESSAGE_BYTES} bytes"
    if isinstance(error, web.HTTPNotFound):
        return 404, "there is no such route; OpenAI's start with /v1, as in /v1/chat/completions"
    if isinstance(error, web.HTTPException):
        return error.status, error.reason
    if isinstance(error, LineTooLong):
        return 431, f"the URL and each header may have {MAX_HEADER_BYTES} bytes"
    if isinstance(error, web.RequestPayloadError | PayloadEncodingError):
        return 400, "the body cannot be read with its Content-Encoding or Transfer-Encoding"
    if isinstance(error, HttpProcessingError):
        return 400, "the request is not valid HTTP/1.1; gRPC has a port of its own"
    if type(error) in _STATUSES:
        return _STATUSES[type(error)], str(error)
    log.error("a request met a fault in the server", exc_info=error)
    return 500, "the server met a fault; its log has the details"


def error_body(error: Exception) -> dict[str, Any]:
    status, message = _status_and_message(error)
    kind = _TYPES.get(status, http.HTTPStatus(status).phrase.replace(" ", "") + "Error")
    param = "model" if isinstance(error, errors.ModelNotFoundError) else getattr(error, "param", None)
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def error_response(error: Exception) -> web.Response:
    body = error_body(error)
    headers = {}
    if isinstance(error, errors.OverloadedError):
        headers["Retry-After"] = str(math.ceil(error.retry_after))
    elif isinstance(error, errors.AuthenticationError):
        headers["WWW-Authenticate"] = "Bearer"
    elif isinstance(error, errors.InternalError):
        headers["X-Should-Retry"] = "false"  # Or OpenAI's clients would send a request that kills engines twice more.
    response = web.json_response(body, status=body["error"]["code"], headers=headers)
    if isinstance(error, errors.UnavailableError):
        response.force_close()  # A balancer can send only a new connection to another server.
    return response
