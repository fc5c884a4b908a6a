"""Translates the SDK's errors to gRPC status codes and trailers, and back."""

from typing import Any

import grpc

from jaxserve_client import errors
from jaxserve_client.wire import metadata_dict

RETRY_TRAILER = "grpc-retry-pushback-ms"
PARAM_TRAILER = "jaxserve-param"
STATE_TRAILER = "jaxserve-state"

STATUS_CODES: dict[type[errors.JaxserveError], grpc.StatusCode] = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    errors.NotAllowedError: grpc.StatusCode.PERMISSION_DENIED,
    errors.ModelNotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.DeadlineExceededError: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.InternalError: grpc.StatusCode.INTERNAL,
}
_ERROR_TYPES = {code: error_type for error_type, code in STATUS_CODES.items()}


def encode_trailers(error: errors.JaxserveError, server_state: str) -> list[tuple[str, str]]:
    """Returns the trailers that carry what an error has besides its message."""
    if isinstance(error, errors.OverloadedError):
        milliseconds = int(error.retry_after * 1000)
        return [(RETRY_TRAILER, str(milliseconds))]
    if isinstance(error, errors.InvalidRequestError) and error.param:
        return [(PARAM_TRAILER, error.param)]
    if isinstance(error, errors.UnavailableError):
        return [(STATE_TRAILER, server_state)]
    return []


def decode_error(rpc_error: Any, address: str) -> errors.JaxserveError:
    code = rpc_error.code()
    details = rpc_error.details() or code.name
    trailers = metadata_dict(rpc_error.trailing_metadata())
    if code == grpc.StatusCode.INVALID_ARGUMENT:
        return errors.InvalidRequestError(details, trailers.get(PARAM_TRAILER))
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        if RETRY_TRAILER not in trailers:  # gRPC itself uses this code, for a message that is too large.
            return errors.InvalidRequestError(f"the request is too large: {details}")
        return errors.OverloadedError(details, retry_after=int(trailers[RETRY_TRAILER]) / 1000)
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        kind, reason = _explain_unavailable(details, trailers.get(STATE_TRAILER))
        return errors.UnavailableError(f"the server at {address} is unavailable: {reason}", kind)
    if code in _ERROR_TYPES:
        return _ERROR_TYPES[code](details)
    return errors.InternalError(f"{code.name}: {details}")


def _explain_unavailable(details: str, server_state: str | None) -> tuple[errors.UnavailableKind, str]:
    """Returns the kind of the failure, and a reason that a user can act on."""
    if server_state == "starting":
        return "starting", details
    if server_state:
        return "other", details
    # The server did not answer, so the text is the gRPC library's. It has no codes for these cases.
    if "HTTP/2" in details or "http1" in details:
        return "not_grpc", "that port does not speak gRPC, and may be the HTTP one"
    if "CERTIFICATE_VERIFY_FAILED" in details or "Hostname Verification" in details:
        return "bad_certificate", "its certificate is not from a trusted authority, or is not for that host name"
    if "Connection refused" in details:
        return "other", "nothing listens there (connection refused)"
    if "WRONG_VERSION_NUMBER" in details:
        return "other", "it does not speak TLS"
    if "failed to connect" in details and ("Socket closed" in details or "reset by peer" in details):
        return "other", "it closed the connection at once, as a server with TLS does to a client without tls=True"
    return "other", details
