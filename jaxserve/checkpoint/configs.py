"""Reads a checkpoint's config.json and generation_config.json."""

import json
from pathlib import Path

import msgspec

from jaxserve.checkpoint.files import read_json
from jaxserve.checkpoint.overrides import read_with_overrides, warn_of_stray_keys, warn_of_unused_factor
from jaxserve.checkpoint.quantization.detect import asks_for_fp8_kv_cache, with_quantization
from jaxserve.checkpoint.sentence_transformers import has_pooling, read_pooling
from jaxserve.config.generation import GenerationConfig
from jaxserve.config.settings import Config
from jaxserve.config.speculative import DRAFT_EXAMPLE
from jaxserve.errors import StartupError
from jaxserve.models.draft_kinds import EAGLE3, head_kind
from jaxserve.models.hf_config import ConfigJson
from jaxserve.models.kv_format import KvFormat
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.multimodal import text_config
from jaxserve.models.registry import build_spec, is_headless
from jaxserve.models.spec import ModelSpec
from jaxserve.models.weight_format import WeightFormat


def read_generation(folder: Path, config: Config | None = None) -> GenerationConfig:
    """Returns the sampling defaults that `config` asks for. It adds the end-of-sequence tokens of config.json."""
    config = config or Config()
    generation = read_json(folder / "generation_config.json", GenerationConfig, optional=True)
    if config.generation_config == "vllm":
        generation = GenerationConfig(eos_token_id=generation.eos_token_id)
    overrides = json.loads(config.override_generation_config or "{}")
    generation = msgspec.convert(msgspec.structs.asdict(generation) | overrides, GenerationConfig)

    whole = read_config_json(folder, config)
    eos_ids = generation.eos_ids + whole.parse(GenerationConfig).eos_ids
    if "text_config" in whole.values and not eos_ids:
        eos_ids = text_config(whole).parse(GenerationConfig).eos_ids
    generation.eos_token_id = eos_ids
    return generation


def read_config_json(folder: Path, config: Config | None = None) -> ConfigJson:
    """Reads config.json, and applies --hf-overrides."""
    config = config or Config()
    path = folder / "config.json"
    if not path.exists() and (folder / "adapter_config.json").exists():
        fix = f"its base model as MODEL, with --enable-lora --lora-modules NAME={folder}"
        raise StartupError(f"{folder} is a LoRA adapter, and not a model", fix)
    if not path.exists():
        raise StartupError(f"{folder} has no config.json", "a model in the Hugging Face layout")
    values = read_with_overrides(path, config.hf_overrides)
    return ConfigJson(path, values, config.max_model_len, is_overridden=bool(config.hf_overrides))


def read_model_config(folder: Path, config: Config | None = None) -> ModelConfig:
    """Returns the model, with the quantisation, the LoRA slots and the type of KV cache that `config` asks for."""
    config = config or Config()
    config_json = read_config_json(folder, config)
    if config.hf_overrides:
        warn_of_stray_keys(read_config_json(folder).values, json.loads(config.hf_overrides))
        warn_of_unused_factor(text_config(config_json).values)
    if kind := head_kind(config_json):
        fix = "the model that it was trained for"
        if kind == EAGLE3:
            fix += f", with this head as the DRAFT of --speculative-config {DRAFT_EXAMPLE}"
        raise StartupError(f"{folder} has a draft head of the kind {kind}, which cannot be served by itself", fix)
    spec = build_spec(config_json)
    if _serves_embeddings(folder, config_json, config):
        spec = spec.with_pooling(read_pooling(folder))
    return with_formats(spec, folder, config)


def _serves_embeddings(folder: Path, config_json: ConfigJson, config: Config) -> bool:
    is_pooling = config.runner == "pooling"
    if config.runner == "auto":
        is_pooling = is_headless(config_json) or has_pooling(folder)
    if is_pooling and config.speculative_config:
        problem = f"{folder} is served for embeddings, so --speculative-config has nothing to draft"
        raise StartupError(problem, "leave it out")
    if not is_pooling and is_headless(config_json):
        raise StartupError(f"{folder} was saved without a head, so it cannot generate text", "--runner pooling")
    return is_pooling


def with_formats(spec: ModelSpec, folder: Path, config: Config) -> ModelConfig:
    """Joins a spec to the formats of its weights and of its KV cache."""
    max_lora_rank = config.max_lora_rank if config.enable_lora else 0
    weight_format = WeightFormat(
        lora_slots=config.lora_slots, max_lora_rank=max_lora_rank, expert_parallel=config.enable_expert_parallel
    )
    is_kv_in_fp8 = config.kv_cache_dtype == "fp8"
    if config.kv_cache_dtype == "auto":
        is_kv_in_fp8 = asks_for_fp8_kv_cache(folder, config.hf_overrides)
    model = ModelConfig(spec, weight_format, KvFormat(is_kv_in_fp8), hf_overrides=config.hf_overrides)
    quantization = None if config.quantization == "none" else config.quantization
    return with_quantization(model, folder, quantization)


def check_length(model: ModelConfig, requested: int | None) -> None:
    """Raises StartupError if --max-model-len is more than the model allows."""
    allowed = model.spec.max_model_len
    if requested and requested > allowed:
        problem = f"--max-model-len is {requested}, but the model allows {allowed} tokens"
        raise StartupError(problem, f"--max-model-len {allowed}, or RoPE scaling with --hf-overrides")
