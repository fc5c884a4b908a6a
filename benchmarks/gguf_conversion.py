"""Writes a checkpoint as GGUF for llama.cpp, with the same bfloat16 numbers."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
import random_hybrid
from huggingface_hub import snapshot_download
from launch import MODEL
from safetensors.numpy import load_file

EXPERTS_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

MODELS = (MODEL, EXPERTS_MODEL, random_hybrid.NAME)

# llama.cpp's names for the architecture and the pre-tokenizer of each of those, by its model_type.
_ARCHITECTURES = {
    "llama": (gguf.MODEL_ARCH.LLAMA, "smollm"),
    "granitemoe": (gguf.MODEL_ARCH.GRANITE_MOE, "refact"),
    "qwen3_5_text": (gguf.MODEL_ARCH.QWEN35, "smollm"),
}


def convert(model: str, path: Path) -> None:
    folder = Path(model)
    if not folder.is_dir():
        folder = Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_bytes())
    architecture, pre_tokenizer = _ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    _add_config(writer, config)
    _add_tokenizer(writer, json.loads((folder / "tokenizer.json").read_bytes()), pre_tokenizer)
    rename = _renamed_hybrid_tensors if architecture == gguf.MODEL_ARCH.QWEN35 else _renamed_tensors
    for name, tensor in rename(folder, config, architecture):
        if tensor.ndim == 1 or "ffn_gate_inp" in name or "conv1d" in name:  # llama.cpp keeps these in float32.
            writer.add_tensor(name, tensor.astype(np.float32))
        else:
            raw_bytes = np.ascontiguousarray(tensor, ml_dtypes.bfloat16).view(np.uint8)
            writer.add_tensor(name, raw_bytes, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_config(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_eos_token_id(config["eos_token_id"])
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    if config["model_type"] == "qwen3_5_text":
        rope = config["rope_parameters"]
        writer.add_key_length(config["head_dim"])
        writer.add_value_length(config["head_dim"])
        writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
        writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
        writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
        writer.add_ssm_state_size(config["linear_key_head_dim"])
        writer.add_ssm_group_count(config["linear_num_key_heads"])
        writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
        writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: dict[str, Any], pre_tokenizer: str) -> None:
    pieces = {token: piece for piece, token in tokenizer["model"]["vocab"].items()}
    pieces |= {added["id"]: added["content"] for added in tokenizer["added_tokens"]}
    token_types = [gguf.TokenType.NORMAL] * len(pieces)
    for added in tokenizer["added_tokens"]:
        token_types[added["id"]] = gguf.TokenType.CONTROL
    merges = [" ".join(pair) if isinstance(pair, list) else pair for pair in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([pieces[token] for token in range(len(pieces))])
    writer.add_token_types(token_types)
    writer.add_token_merges(merges)
    writer.add_add_bos_token(False)


def _renamed_tensors(
    folder: Path, config: dict[str, Any], architecture: gguf.MODEL_ARCH
) -> Iterator[tuple[str, np.ndarray]]:
    gguf_names = gguf.TensorNameMap(architecture, config["num_hidden_layers"])
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    interleaved = np.arange(head_dim).reshape(2, -1).T.ravel()  # llama.cpp's RoPE pairs a dimension with the next one.
    for checkpoint_name, tensor in load_file(folder / "model.safetensors").items():
        module = checkpoint_name.removesuffix(".weight")
        if module.endswith(".input_linear"):  # It holds each expert's gate, and then its up projection.
            layer = module.split(".")[2]
            gates, ups = np.split(tensor, 2, axis=1)
            yield f"blk.{layer}.ffn_gate_exps.weight", gates
            yield f"blk.{layer}.ffn_up_exps.weight", ups
            continue
        name = f"{gguf_names[module]}.weight"
        if ".attn_q." in name or ".attn_k." in name:
            head_starts = np.arange(0, len(tensor), head_dim)
            tensor = tensor[(head_starts[:, None] + interleaved).ravel()]
        yield name, tensor


def _renamed_hybrid_tensors(
    folder: Path, config: dict[str, Any], architecture: gguf.MODEL_ARCH
) -> Iterator[tuple[str, np.ndarray]]:
    """Each key head must have one value head, since llama.cpp orders a larger group differently."""
    gguf_names = gguf.TensorNameMap(architecture, config["num_hidden_layers"])
    for checkpoint_name, tensor in load_file(folder / "model.safetensors").items():
        module = checkpoint_name.removesuffix(".weight")
        if module.endswith(".A_log"):
            yield gguf_names[module], -np.exp(tensor.astype(np.float32))
        elif module.endswith(".dt_bias"):
            yield f"blk.{module.split('.')[2]}.ssm_dt.bias", tensor
        elif module.endswith("norm") and "linear_attn" not in module:  # The checkpoint stores these scales less 1.
            yield f"{gguf_names[module]}.weight", 1 + tensor.astype(np.float32)
        else:
            yield f"{gguf_names[module]}.weight", tensor.squeeze()
