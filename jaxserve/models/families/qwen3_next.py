"""Qwen3-Next: the layers of Qwen3.5 with experts, but with delta-net's projections stored in two modules."""

from jaxserve.models import qwen_hybrid, standard
from jaxserve.models.experts import ExpertsSpec
from jaxserve.models.hf_config import ConfigJson, Count, Size, read_decoder_config
from jaxserve.models.mlp import MlpSpec
from jaxserve.models.spec import ModelSpec

ARCHITECTURES = ("Qwen3NextForCausalLM",)
MODEL_TYPES = ("qwen3_next",)


class Qwen3NextConfig(qwen_hybrid.HybridMoeConfig):
    num_experts: Count = 512
    num_experts_per_tok: Size = 10
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None


def build(config_json: ConfigJson) -> ModelSpec:
    config = read_decoder_config(config_json, Qwen3NextConfig)

    def mlp(index: int) -> MlpSpec | ExpertsSpec:
        is_dense = index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step
        if is_dense or not config.num_experts:
            return standard.mlp(config, index)
        return qwen_hybrid.experts(config_json, config, index)

    return qwen_hybrid.model(config_json, config, mlp, fused=True)
