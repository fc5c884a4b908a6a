"""Sorts the failures of a request by kind, so that a command can suggest a fix without reading their text."""

import enum

from jaxserve_client import AuthenticationError, InvalidRequestError, ModelNotFoundError, UnavailableError

# The fields that an error names when a prompt is too long. vLLM names the last two.
_LENGTH_PARAMS = ("prompt", "messages", "input_tokens", "max_tokens")


class FailureKind(enum.Enum):
    """What went wrong, as far as it decides what the user should try next."""

    HTTP_UNREACHABLE = enum.auto()
    HTTP_DISCONNECTED = enum.auto()  # A port with TLS does that to plain HTTP.
    GRPC_UNREACHABLE = enum.auto()
    NOT_HTTP = enum.auto()  # The port speaks another protocol.
    NOT_GRPC = enum.auto()
    BAD_CERTIFICATE = enum.auto()
    BAD_API_KEY = enum.auto()
    NOT_READY = enum.auto()
    UNKNOWN_MODEL = enum.auto()
    NOT_FOUND = enum.auto()  # An HTTP 404 that may be about the route or the model.
    BAD_PROMPT = enum.auto()
    BAD_HTTP_REQUEST = enum.auto()  # Any other HTTP 4xx.
    OTHER = enum.auto()


class RequestFailed(Exception):
    """One request of a benchmark failed."""

    def __init__(self, message: str, kind: FailureKind = FailureKind.OTHER) -> None:
        super().__init__(message)
        self.kind = kind


def kind_of_sdk_error(error: Exception) -> FailureKind:
    if isinstance(error, AuthenticationError):
        return FailureKind.BAD_API_KEY
    if isinstance(error, ModelNotFoundError):
        return FailureKind.UNKNOWN_MODEL
    if isinstance(error, InvalidRequestError) and error.param in _LENGTH_PARAMS:
        return FailureKind.BAD_PROMPT
    if not isinstance(error, UnavailableError):
        return FailureKind.OTHER
    if error.kind == "starting":
        return FailureKind.NOT_READY
    if error.kind == "not_grpc":
        return FailureKind.NOT_GRPC
    if error.kind == "bad_certificate":
        return FailureKind.BAD_CERTIFICATE
    return FailureKind.GRPC_UNREACHABLE


def kind_of_http_error(status: int, param: object) -> FailureKind:
    """`param` is the field that the error's body names, if it names one."""
    if status == 401:
        return FailureKind.BAD_API_KEY
    if status == 503:
        return FailureKind.NOT_READY
    if not 400 <= status < 500:
        return FailureKind.OTHER
    if param == "model":
        return FailureKind.UNKNOWN_MODEL
    if status == 404:
        return FailureKind.NOT_FOUND
    if param in _LENGTH_PARAMS:
        return FailureKind.BAD_PROMPT
    return FailureKind.BAD_HTTP_REQUEST
