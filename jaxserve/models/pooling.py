"""Says how an embedding model makes one vector of a text."""

from typing import Literal

import msgspec

from jaxserve.models.tensor_names import Alias

PoolingMode = Literal["lasttoken", "mean"]

_TOP_MODULES = (
    "embed_tokens",
    "layers",
    "norm",
    "embed_tokens_per_layer",
    "per_layer_model_projection",
    "per_layer_projection_norm",
)
# transformers saves a model that has no head without the `model.` in its names, also within a multimodal wrapper.
HEADLESS_ALIASES = (
    Alias("language_model.", "model.", is_prefix=True),
    *(Alias(f"{module}.", f"model.{module}.", is_prefix=True) for module in _TOP_MODULES),
)


class PoolingSpec(msgspec.Struct, frozen=True):
    """The defaults are those for a checkpoint that does not say, as in vLLM."""

    mode: PoolingMode = "lasttoken"
    normalize: bool = True
    dimensions: int | None = None  # Only this many numbers are returned, unless a request asks for others.
    prompt: str = ""  # It goes before every text.
    as_chat: bool = False  # A text is a user's message to the chat template, and the prompt a system message.
