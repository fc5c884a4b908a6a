"""The Python SDK for jaxserve. Only the names in `__all__` are public; the modules that hold them are not."""

from typing import TYPE_CHECKING, Any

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
from jaxserve_client.replies import Chunk, Logprob, ModelInfo, Reply, ToolCall, Usage

if TYPE_CHECKING:
    from jaxserve_client.grpc_clients import AsyncClient, Client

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


def __getattr__(name: str) -> Any:
    """Imports the clients on first use. A server's engine needs only the errors, and would wait for gRPC's import."""
    if name not in ("AsyncClient", "Client"):
        raise AttributeError(f"module 'jaxserve_client' has no attribute {name!r}")
    from jaxserve_client import grpc_clients

    return getattr(grpc_clients, name)
