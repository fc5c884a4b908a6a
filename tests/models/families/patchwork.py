"""A made-up family with names of its own, fused projections, scales, and layers that differ."""

import msgspec

from jaxserve.models.attention import AttentionSpec
from jaxserve.models.linear import LinearSpec, ModuleRows
from jaxserve.models.mlp import MlpSpec
from jaxserve.models.rope import read_rope
from jaxserve.models.spec import ModelSpec, Residual
from jaxserve.models.weights import NormSpec

ARCHITECTURES = ("PatchworkForCausalLM",)
MODEL_TYPES = ("patchwork",)


class PatchworkConfig(msgspec.Struct):
    vocab_size: int
    hidden_size: int
    num_attention_heads: int
    rms_norm_eps: float
    head_size: int
    qk_norm: bool
    blocks: list[tuple[int, int | None, int]]  # Each layer's KV heads, window and intermediate size.


def build(config_json):
    config = config_json.parse(PatchworkConfig)
    hidden, heads, dim = config.hidden_size, config.num_attention_heads, config.head_size
    rope = read_rope(config_json, 512)

    def norm(name, size=hidden):
        return NormSpec(f"{name}.weight", size, config.rms_norm_eps)

    def linear(name, in_features, split, *row_counts):
        rows = [ModuleRows(name, count, sum(row_counts[:index])) for index, count in enumerate(row_counts)]
        return LinearSpec(tuple(rows), in_features, split)

    layers = []
    for index, (kv_heads, window, width) in enumerate(config.blocks):
        at = f"net.{index}"
        qkv = linear(f"{at}.qkv", hidden, "output", heads * dim, kv_heads * dim, kv_heads * dim)
        output = linear(f"{at}.out", heads * dim, "input", hidden)
        qk_norms = (norm(f"{at}.q_ln", dim), norm(f"{at}.k_ln", dim)) if config.qk_norm else ()
        attention = AttentionSpec(heads, kv_heads, dim, qkv, output, rope, window, 2 / dim**0.5, *qk_norms)
        gate_up = linear(f"{at}.fc1", hidden, "output", width, width)
        mlp = MlpSpec(gate_up, linear(f"{at}.fc2", width, "input", hidden))
        layers.append((Residual(norm(f"{at}.ln1"), attention), Residual(norm(f"{at}.ln2"), mlp, scale=4.0)))
    head = linear("unembed", hidden, "output", config.vocab_size)
    fields = {"tie_word_embeddings": False, "max_model_len": 512, "dtype": "float32"}
    fields |= {"embedding_scale": 2.0, "logit_scale": 0.5, "ignored_tensors": ("vision.*",)}
    return ModelSpec(config.vocab_size, hidden, "wte", tuple(layers), norm("ln"), head, **fields)
