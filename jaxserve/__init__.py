"""A JAX inference server for Llama-family models. The names listed here are public, and the modules are not."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxserve.errors import StartupError
    from jaxserve.frontend.llm import LLM, AsyncLLM
    from jaxserve_client import (
        AsyncClient,
        AuthenticationError,
        Chunk,
        Client,
        DeadlineExceededError,
        InternalError,
        InvalidRequestError,
        JaxserveError,
        Logprob,
        ModelInfo,
        ModelNotFoundError,
        NotAllowedError,
        OverloadedError,
        Reply,
        ToolCall,
        UnavailableError,
        Usage,
        __version__,
    )

__all__ = [
    "LLM",
    "AsyncClient",
    "AsyncLLM",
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
    "StartupError",
    "ToolCall",
    "UnavailableError",
    "Usage",
    "__version__",
]

_HOMES = {
    "LLM": "jaxserve.frontend.llm",
    "AsyncLLM": "jaxserve.frontend.llm",
    "StartupError": "jaxserve.errors",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that neither the engine nor `jaxserve chat` waits for the front end's libraries."""
    if name not in __all__:
        raise AttributeError(f"module 'jaxserve' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "jaxserve_client")), name)
