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
    details: JsonObject = {"type": _ERROR_TYPES.get(error.status, "invalid_request_error"), "message": message}
    if error.param == "thread":  # With this code, Anthropic's clients go on without a thread.
        details["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": details}
