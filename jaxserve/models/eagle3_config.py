"""Builds the spec of an EAGLE-3 head from its config.json, in the `speculators` layout or in the original one.

The `speculators` layout has the decoder's settings in `transformer_layer_config`. The original one is a Llama config
with a few more keys, as the EAGLE authors, SpecForge, AngelSlim and NVIDIA's Model Optimizer write it.
"""

import msgspec
from msgspec.structs import replace

from jaxserve.errors import StartupError
from jaxserve.models import standard
from jaxserve.models.attention import AttentionSpec
from jaxserve.models.draft_kinds import is_speculators_layout
from jaxserve.models.eagle3 import TARGET_OFFSETS, Eagle3Spec
from jaxserve.models.families.llama import LlamaConfig
from jaxserve.models.hf_config import ConfigJson, Size, read_decoder_config, read_windows
from jaxserve.models.linear import LinearSpec, ModuleRows
from jaxserve.models.rope import check_rope, read_rope
from jaxserve.models.spec import Layer, ModelSpec
from jaxserve.models.tensor_names import Alias

ANOTHER_HEAD = "an EAGLE-3 head that was trained for this model"

# The spec has the names of an ordinary Llama. A head has them without "model.", and may call its one layer "midlayer".
_ALIASES = (
    Alias("midlayer.", "model.layers.0.", is_prefix=True),
    Alias("layers.", "model.layers.", is_prefix=True),
    Alias("embed_tokens.", "model.embed_tokens.", is_prefix=True),
    Alias("norm.", "model.norm.", is_prefix=True),
    Alias("hidden_norm.", "model.layers.0.hidden_norm.", is_prefix=True),
)
# These serve only in training.
_IGNORED_TENSORS = ("*inv_freq", "t2d", "verifier_lm_head.*", "verifier_norm.*")

# With any other value of these keys in `eagle_config`, a head computes something else than EAGLE-3.
_PLAIN_OPTIONS = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}


class _HeadOptions(msgspec.Struct):
    """The keys that both layouts have at the top of config.json."""

    architectures: list[str] | None = None
    transformer_layer_config: dict[str, object] | None = None
    eagle_config: dict[str, object] | None = None
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    norm_before_residual: bool | None = None
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    embed_requires_grad: bool = False


class _NestedOptions(msgspec.Struct):
    """The keys of `eagle_config`, which only the original layout has."""

    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    layer_ids: list[int] | None = None
    norm_before_fc: bool = False


def build_head_spec(config_json: ConfigJson, target: ModelSpec) -> ModelSpec:
    """Returns the head's spec, or raises StartupError if its config shows that it is for another model."""
    options = config_json.parse(_HeadOptions)
    nested = _read_nested_options(config_json, options)
    is_speculators = is_speculators_layout(config_json)
    layer_json = config_json
    if is_speculators:
        layer_json = config_json.with_values(options.transformer_layer_config or {})
    has_qk_norm = _has_qwen3_layers(layer_json, options, is_speculators=is_speculators)
    if has_qk_norm and "head_dim" not in layer_json.values:
        layer_json = layer_json.changed(head_dim=128)
    config = read_decoder_config(layer_json, LlamaConfig)
    _check_sizes(config_json, config, options, target)

    target_layers = _target_layers(config_json, options, nested, len(target.layers))
    features_size = len(target_layers) * target.hidden_size
    feature_norms = [
        standard.norm(config, f"fc_norm.{index}", target.hidden_size) for index in range(len(target_layers))
    ]
    has_input_norm = options.norm_before_fc or nested.norm_before_fc
    norm_before_residual = options.norm_before_residual
    if norm_before_residual is None:  # The default differs between the layouts, as in vLLM.
        norm_before_residual = is_speculators
    draft_vocab_size = options.draft_vocab_size or config.vocab_size
    eagle = Eagle3Spec(
        target_layers=target_layers,
        fc=standard.whole_linear("fc", config.hidden_size, features_size),
        input_norm=standard.norm(config, "input_norm", features_size) if has_input_norm else None,
        feature_norms=tuple(feature_norms) if options.fc_norm else (),
        hidden_norm=standard.norm(config, "model.layers.0.hidden_norm"),
        norm_before_residual=norm_before_residual,
        norm_output=options.norm_output,
        target_offsets=TARGET_OFFSETS if draft_vocab_size != config.vocab_size else None,
        # The tensors have the last word on this.
        has_embedding=options.embed_requires_grad or config.hidden_size != target.hidden_size,
    )
    return replace(
        standard.model(config, _build_layers(layer_json, config, has_qk_norm=has_qk_norm), target.max_model_len),
        head=LinearSpec((ModuleRows("lm_head", draft_vocab_size),), config.hidden_size, "output"),
        tie_word_embeddings=False,
        aliases=_ALIASES,
        ignored_tensors=_IGNORED_TENSORS,
        eagle=eagle,
    )


def _read_nested_options(config_json: ConfigJson, options: _HeadOptions) -> _NestedOptions:
    values = options.eagle_config or {}
    for key, plain_value in _PLAIN_OPTIONS.items():
        if values.get(key, plain_value) != plain_value:
            problem = f"{config_json.path} has {key}: {str(values[key]).lower()} in eagle_config, unlike EAGLE-3"
            raise StartupError(problem, ANOTHER_HEAD)
    return config_json.with_values(values).parse(_NestedOptions)


def _has_qwen3_layers(layer_json: ConfigJson, options: _HeadOptions, *, is_speculators: bool) -> bool:
    """The original layout may have the target's `model_type` over Llama's layers, so its architecture decides."""
    if is_speculators:
        model_type = layer_json.values.get("model_type", "llama")
        if model_type not in ("llama", "qwen3"):
            raise layer_json.unsupported(f"an EAGLE-3 head with {model_type} layers", "llama or qwen3 layers")
        return model_type == "qwen3"
    if "kv_lora_rank" in layer_json.values:
        raise layer_json.unsupported("an EAGLE-3 head with latent attention", "llama or qwen3 layers")
    return any("Qwen3ForCausalLM" in name for name in options.architectures or ())


def _check_sizes(config_json: ConfigJson, config: LlamaConfig, options: _HeadOptions, target: ModelSpec) -> None:
    head = f"the EAGLE-3 head in {config_json.path.parent}"
    trained_size = options.target_hidden_size or config.hidden_size
    if trained_size != target.hidden_size:
        problem = f"{head} is for a hidden size of {trained_size}, but the model's is {target.hidden_size}"
        raise StartupError(problem, ANOTHER_HEAD)
    if config.vocab_size != target.vocab_size:
        problem = f"{head} is for a vocabulary of {config.vocab_size} tokens, but the model has {target.vocab_size}"
        raise StartupError(problem, ANOTHER_HEAD)
    if options.draft_vocab_size and options.draft_vocab_size > config.vocab_size:
        raise config_json.invalid(f"has a draft_vocab_size of {options.draft_vocab_size}, more than its vocab_size")


def _target_layers(
    config_json: ConfigJson, options: _HeadOptions, nested: _NestedOptions, num_layers: int
) -> tuple[int, ...]:
    """Returns the layers in the order in which the target passes them, which is how the features are collected."""
    layers = options.eagle_aux_hidden_state_layer_ids or nested.layer_ids
    if not layers and nested.eagle_aux_hidden_state_layer_ids:
        # SpecForge and Model Optimizer name the layers whose outputs are taken.
        layers = [index + 1 for index in nested.eagle_aux_hidden_state_layer_ids]
    layers = sorted(layers or [2, num_layers // 2, num_layers - 3])
    if layers[0] < 0 or layers[-1] > num_layers:
        problem = f"the EAGLE-3 head in {config_json.path.parent} reads the inputs of the layers {layers}"
        raise StartupError(f"{problem}, but the model has {num_layers} layers", ANOTHER_HEAD)
    return tuple(layers)


def _build_layers(layer_json: ConfigJson, config: LlamaConfig, *, has_qk_norm: bool) -> list[Layer]:
    """A head has its own RoPE, which need not be the target's. It has windows only where `layer_types` says so."""
    rope = read_rope(layer_json, config.max_position_embeddings or 2048, default_share=1.0)
    windows = read_windows(layer_json, config, first_sliding_layer=config.num_hidden_layers)
    bias = config.attention_bias
    layers = []
    for index, window in enumerate(windows):
        attention = standard.attention(
            config, index, rope, window=window, qkv_bias=bias, output_bias=bias, qk_norm=has_qk_norm
        )
        check_rope(layer_json, rope, attention.head_dim)
        if index == 0:
            attention = _with_doubled_input(attention)
        layers.append(standard.layer(config, index, attention, standard.mlp(config, index, bias=config.mlp_bias)))
    return layers


def _with_doubled_input(attention: AttentionSpec) -> AttentionSpec:
    return replace(attention, qkv=replace(attention.qkv, in_features=2 * attention.qkv.in_features))
