"""Defines the errors that a call can raise. `LLM` raises the same ones as a client of a server."""

from typing import Literal

UnavailableKind = Literal[
    "starting",  # The server answered that it is still starting.
    "not_grpc",  # The port speaks another protocol.
    "bad_certificate",  # The client does not trust the server's certificate.
    "other",
]


class JaxserveError(Exception):
    """The base of every error that jaxserve raises."""

    prompt_index: int | None = None  # If one prompt of a list is the cause, this is its index.


class InvalidRequestError(JaxserveError, ValueError):
    """The request is wrong, and sending it again will not help. `param` is the field at fault, if one is."""

    def __init__(self, message: str, param: str | None = None, *, context_exceeded: bool = False) -> None:
        super().__init__(message)
        self.param = param
        self.context_exceeded = context_exceeded  # The server sets this, for the APIs that have a code for it.


class AuthenticationError(JaxserveError):
    """The server needs an API key, and got none or a wrong one."""


class NotAllowedError(JaxserveError):
    """The server's operator has not enabled this call."""


class ModelNotFoundError(JaxserveError):
    """The server has no model of that name."""


class OverloadedError(JaxserveError):
    """The queue is full. Try again after `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class UnavailableError(JaxserveError):
    """The server cannot be reached, is starting or stopping, or has given up on its engine."""

    def __init__(self, message: str, kind: UnavailableKind = "other") -> None:
        super().__init__(message)
        self.kind = kind


class DeadlineExceededError(JaxserveError, TimeoutError):
    """The call's `timeout` has passed."""


class InternalError(JaxserveError):
    """The request failed inside the server."""
