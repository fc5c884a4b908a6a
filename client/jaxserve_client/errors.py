"""What a call can raise. The embedded model raises the same errors as a client of a server."""


class JaxserveError(Exception):
    """The base of every error that jaxserve raises."""


class InvalidRequestError(JaxserveError, ValueError):
    """The request is wrong, and sending it again will not help. `param` is the field at fault, if one is."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class AuthenticationError(JaxserveError):
    """The server needs an API key, and got none or a wrong one."""


class NotAllowedError(JaxserveError):
    """The server's operator has not turned this call on."""


class ModelNotFoundError(JaxserveError):
    """The server has no model of that name."""


class OverloadedError(JaxserveError):
    """The queue is full. Try again after `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class UnavailableError(JaxserveError):
    """The server cannot be reached, is starting or stopping, or has given up on its engine."""


class DeadlineExceededError(JaxserveError, TimeoutError):
    """The call's `timeout` has passed."""


class InternalError(JaxserveError):
    """The request failed inside the server."""
