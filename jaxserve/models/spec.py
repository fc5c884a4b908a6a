"""The description of a model that a family builds from config.json, and that every other part of the server reads."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

import msgspec

from jaxserve.models.attention import AttentionSpec
from jaxserve.models.delta_net import DeltaNetSpec
from jaxserve.models.eagle3 import Eagle3Spec
from jaxserve.models.experts import ExpertsSpec
from jaxserve.models.linear import LinearSpec
from jaxserve.models.mlp import MlpSpec
from jaxserve.models.per_layer_inputs import PerLayerEmbeddingSpec, PerLayerInputSpec
from jaxserve.models.pooling import HEADLESS_ALIASES, PoolingSpec
from jaxserve.models.tensor_names import Alias
from jaxserve.models.weights import NormSpec

# Each kind of body has a module in `jaxserve/layers` that computes it, and answers three questions for `tp` devices:
#   weights(tp, weight_format)    which arrays it holds, and which parts of the checkpoint they come from
#   cache(tp)                     what it keeps of each token or of each request, if anything
#   activation_bytes(tp, ...)     about how much memory a step needs while the body runs
Body = AttentionSpec | DeltaNetSpec | MlpSpec | ExpertsSpec | PerLayerInputSpec


class Residual(msgspec.Struct, frozen=True):
    """One residual block: x + scale * post_norm(body(pre_norm(x)))."""

    pre_norm: NormSpec | None
    body: Body
    post_norm: NormSpec | None = None
    scale: float = 1.0
    output_scale: str | None = None  # This tensor has one number, by which the whole sum is multiplied.


Layer = tuple[Residual, ...]


def block_prefix(layer_index: int, block_index: int) -> str:
    return f"layers.{layer_index}.{block_index}"


class ModelSpec(msgspec.Struct, frozen=True):
    """A decoder-only transformer. Its layers need not be alike."""

    vocab_size: int
    hidden_size: int
    embedding: str  # The name of its module in the checkpoint.
    layers: tuple[Layer, ...]
    final_norm: NormSpec
    head: LinearSpec
    tie_word_embeddings: bool  # The embedding serves as the head, whose own module is not read.
    max_model_len: int
    dtype: str  # That of the checkpoint.
    embedding_scale: float = 1.0
    per_layer_embedding: PerLayerEmbeddingSpec | None = None
    logit_scale: float = 1.0
    logit_cap: float | None = None  # With this, a logit is cap * tanh(logit / cap).
    overflows_float16: bool = False  # Its activations grow beyond what float16 holds.
    aliases: tuple[Alias, ...] = ()  # The other names that checkpoints and adapters give its tensors.
    ignored_tensors: tuple[str, ...] = ()  # Glob patterns for tensors that a checkpoint may hold to no effect.
    eagle: Eagle3Spec | None = None  # With this, it is an EAGLE-3 head, whose `head` may have fewer rows than tokens.
    pooling: PoolingSpec | None = None  # With this, it makes embeddings, and its head is not read.

    @property
    def head_module(self) -> str:
        return self.head.modules[0].name

    @property
    def max_stages(self) -> int:
        """The most pipeline stages that it can be cut into. A stage passes on nothing but the hidden states."""
        shares_kv = any(attention.kv_from is not None for attention in self.attention_layers())
        return 1 if shares_kv or self.per_layer_embedding else len(self.layers)

    def with_pooling(self, pooling: PoolingSpec) -> "ModelSpec":
        aliases = (*self.aliases, *HEADLESS_ALIASES)
        ignored = (*self.ignored_tensors, f"{self.head_module}.*")
        return msgspec.structs.replace(self, pooling=pooling, aliases=aliases, ignored_tensors=ignored)

    def blocks(self, layers: range | None = None) -> Iterator[tuple[str, Residual]]:
        """Yields the residual blocks of these layers, or of all, in order. Each has the prefix of its weights."""
        for layer_index in range(len(self.layers)) if layers is None else layers:
            for block_index, block in enumerate(self.layers[layer_index]):
                yield block_prefix(layer_index, block_index), block

    def attention_layers(self, layers: range | None = None) -> list[AttentionSpec]:
        return [block.body for _, block in self.blocks(layers) if isinstance(block.body, AttentionSpec)]

    def recurrent_layers(self) -> list[DeltaNetSpec]:
        return [block.body for _, block in self.blocks() if isinstance(block.body, DeltaNetSpec)]

    def expert_layers(self) -> list[ExpertsSpec]:
        return [block.body for _, block in self.blocks() if isinstance(block.body, ExpertsSpec)]

    def gate_modules(self) -> set[str]:
        """Returns the routers and the other linear modules with one output for each expert, head or token."""
        linears = [delta_net.ba for delta_net in self.recurrent_layers()]
        for experts in self.expert_layers():
            linears += filter(None, (experts.router.linear, experts.shared_gate))
        return {rows.name for linear in linears for rows in linear.modules}

    def own_name(self, name: str) -> str:
        """Returns this spec's name for a tensor of a checkpoint."""
        for alias in self.aliases:
            name = alias.to_own(name)
        return name

    def ignores(self, name: str) -> bool:
        """Returns whether a checkpoint may hold this tensor to no effect."""
        return any(fnmatchcase(name, pattern) for pattern in self.ignored_tensors)
