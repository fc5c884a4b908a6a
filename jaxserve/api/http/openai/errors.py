"""Writes errors in OpenAI's format."""

import http

from jaxserve.api.http.body import JsonObject
from jaxserve.api.http.errors import ErrorInfo


def openai_error_body(error: ErrorInfo) -> JsonObject:
    details = {"message": error.message, "type": _error_type(error.status), "param": error.param, "code": error.status}
    return {"error": details}


def _error_type(status: int) -> str:
    """Names the error after its status, as in BadRequestError or NotFoundError."""
    if status == 500:
        return "InternalServerError"  # Its phrase already ends in "Error".
    return http.HTTPStatus(status).phrase.replace(" ", "") + "Error"


def responses_error_body(error: ErrorInfo) -> JsonObject:
    """The Responses API has a word for its code, by which agents know a full context and a lost response."""
    code = None
    if error.context_exceeded:
        code = "context_length_exceeded"
    elif error.status == 404 and error.param == "previous_response_id":
        code = "previous_response_not_found"
    return {"error": openai_error_body(error)["error"] | {"code": code}}
