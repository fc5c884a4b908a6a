"""A JAX inference server for Llama-family models. Only the names in `__all__` are public; the modules are not."""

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

# The other public names come from jaxserve_client.
_MODULES = {
    "LLM": "jaxserve.frontend.llm",
    "AsyncLLM": "jaxserve.frontend.llm",
    "StartupError": "jaxserve.errors",
}


def __getattr__(name: str) -> Any:
    """Imports a name on first use, so that the engine and `jaxserve chat` do not load the front end's libraries."""
    if name not in __all__:
        raise AttributeError(f"module 'jaxserve' has no attribute {name!r}")
    module = importlib.import_module(_MODULES.get(name, "jaxserve_client"))
    return getattr(module, name)
