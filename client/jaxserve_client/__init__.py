"""The Python SDK for jaxserve. Only the names in `__all__` are public; the modules that hold them are not."""

from jaxserve_client._version import __version__
from jaxserve_client.errors import (
    AuthenticationError,
    DeadlineExceededError,
    InternalError,
    InvalidRequestError,
    JaxserveError,
    ModelNotFoundError,
    NotAllowedError,
    OverloadedError,
    UnavailableError,
)
from jaxserve_client.grpc_clients import AsyncClient, Client
from jaxserve_client.replies import Chunk, Logprob, ModelInfo, Reply, ToolCall, Usage

__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "Chunk",
    "Client",
    "DeadlineExceededError",
    "InternalError",
    "InvalidRequestError",
    "JaxserveError",
    "Logprob",
    "ModelInfo",
    "ModelNotFoundError",
    "NotAllowedError",
    "OverloadedError",
    "Reply",
    "ToolCall",
    "UnavailableError",
    "Usage",
    "__version__",
]
