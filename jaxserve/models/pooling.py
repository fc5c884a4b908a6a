"""Says how an embedding model makes one vector of a text."""

from typing import Literal

import msgspec

from jaxserve.models.tensor_names import Alias

PoolingMode = Literal["lasttoken", "mean"]

# transformers saves a model that has no head without the `model.` in its names.
HEADLESS_ALIASES = tuple(
    Alias(f"{module}.", f"model.{module}.", is_prefix=True) for module in ("embed_tokens", "layers", "norm")
)


class PoolingSpec(msgspec.Struct, frozen=True):
    """The defaults are those for a checkpoint that does not say, as in vLLM."""

    mode: PoolingMode = "lasttoken"
    normalize: bool = True
    dimensions: int | None = None  # Only this many numbers are returned, unless a request asks for others.
    prompt: str = ""  # It goes before every text.
    as_chat: bool = False  # A text is a user's message to the chat template, and the prompt a system message.
