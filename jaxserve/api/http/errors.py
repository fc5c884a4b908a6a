"""Gives each error its HTTP status, message and headers. Each API writes the body in its own format."""

import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong, PayloadEncodingError

from jaxserve.api.connection_limits import MAX_HEADER_BYTES
from jaxserve_client import errors
from jaxserve_client.wire import MAX_MESSAGE_BYTES

log = logging.getLogger("jaxserve")

_MAIN_ROUTES = "the main ones are /v1/chat/completions, /v1/completions, /v1/embeddings, /v1/responses and /v1/messages"
_STATUSES: dict[type[Exception], int] = {
    errors.AuthenticationError: 401,
    errors.NotAllowedError: 403,
    errors.ModelNotFoundError: 404,
    errors.OverloadedError: 503,
    errors.UnavailableError: 503,
    errors.InternalError: 500,
}


class ErrorInfo(NamedTuple):
    """What a client is told about an error."""

    status: int
    message: str
    param: str | None = None  # The request field at fault.
    context_exceeded: bool = False


class NotFoundError(errors.InvalidRequestError):
    """A request names a stored response or an operation that the server does not have."""


ErrorFormat = Callable[[ErrorInfo], dict[str, Any]]  # It builds the JSON body of an error, as one API writes it.


def describe_error(error: Exception) -> ErrorInfo:
    """An unexpected exception is logged, and its text is not shown to the client."""
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        return ErrorInfo(413, f"the body may have {MAX_MESSAGE_BYTES} bytes")
    if isinstance(error, web.HTTPNotFound):
        return ErrorInfo(404, f"there is no such route; {_MAIN_ROUTES}")
    if isinstance(error, web.HTTPException):
        return ErrorInfo(error.status, error.reason)
    if isinstance(error, LineTooLong):
        return ErrorInfo(431, f"the URL and each header may have {MAX_HEADER_BYTES} bytes")
    if isinstance(error, web.RequestPayloadError | PayloadEncodingError):
        return ErrorInfo(400, "the body cannot be read with its Content-Encoding or Transfer-Encoding")
    if isinstance(error, HttpProcessingError):
        return ErrorInfo(400, "the request is not valid HTTP/1.1; gRPC has a port of its own")
    if isinstance(error, errors.InvalidRequestError):
        status = 404 if isinstance(error, NotFoundError) else 400
        return ErrorInfo(status, str(error), error.param, error.context_exceeded)
    if type(error) in _STATUSES:
        param = "model" if isinstance(error, errors.ModelNotFoundError) else None
        return ErrorInfo(_STATUSES[type(error)], str(error), param)
    log.error("a request met a fault in the server", exc_info=error)
    return ErrorInfo(500, "the server met a fault; its log has the details")


def error_response(error: Exception, error_format: ErrorFormat) -> web.Response:
    info = describe_error(error)
    response = web.json_response(error_format(info), status=info.status)
    if isinstance(error, errors.OverloadedError):
        response.headers["Retry-After"] = str(math.ceil(error.retry_after))
    elif isinstance(error, errors.AuthenticationError):
        response.headers["WWW-Authenticate"] = "Bearer"
    elif isinstance(error, errors.InternalError):
        # Without this, OpenAI's clients would send a request that crashes engines twice more.
        response.headers["X-Should-Retry"] = "false"
    elif isinstance(error, errors.UnavailableError):
        response.force_close()  # A load balancer can send only a new connection to another server.
    return response
