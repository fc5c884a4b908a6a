"""Writes errors in Anthropic's format."""

from jaxserve.api.http.body import JsonObject
from jaxserve.api.http.errors import ErrorInfo

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def anthropic_error_body(error: ErrorInfo) -> JsonObject:
    message = error.message
    if error.context_exceeded:  # Anthropic's agent shortens its history when it finds these words.
        message = f"prompt is too long: {message}"
    return {
        "type": "error",
        "error": {"type": _ERROR_TYPES.get(error.status, "invalid_request_error"), "message": message},
    }
