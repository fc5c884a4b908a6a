"""Write family-variants.json, the references for edited configs of the newer families, and three quantised checkpoints.

python make_family_variants.py        # in the environment that make_families.py describes, with accelerate
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from make_checkpoints import NEW_TOKENS, greedy, shape, versions, write_json
from make_families import FULL, LINEAR, LOCAL, delta_net, qwen3_5, randomise, rope
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    FineGrainedFP8Config,
    Mxfp4Config,
)

HERE = Path(__file__).parent
LONG = [1.0 + index for index in range(12)]
FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

# name: (base, keys of the text model's config to set, keys to remove)
VARIANTS = {
    "gemma3-as-transformers-4-wrote-it": (
        "gemma3-tiny",
        {
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 500.0,
            "rope_scaling": {"rope_type": "linear", "factor": 4},
        },
        [
            "layer_types",
            "rope_parameters",
            "_sliding_window_pattern",
            "head_dim",
            "query_pre_attn_scalar",
            "hidden_activation",
        ],
    ),
    "gemma3-cap-that-the-wrapper-ignores": ("gemma3-tiny", {"final_logit_softcapping": 5.0, "sliding_window": 9}, []),
    "gemma4-as-published": (
        "gemma4-tiny",
        {
            "global_head_dim": 64,
            "num_global_key_value_heads": 1,
            "use_bidirectional_attention": "vision",
            "sliding_window": 9,
        },
        ["per_layer_config", "rope_parameters", "final_logit_softcapping"],
    ),
    "phi3-su-with-a-window": (
        "phi3-tiny",
        {
            "partial_rotary_factor": 0.75,
            "sliding_window": 30,
            "rope_scaling": {"type": "su", "short_factor": LONG, "long_factor": LONG},
        },
        ["rope_parameters"],
    ),
    "phi4-plain-rope": ("phi3-tiny", {"rope_theta": 250000.0, "rope_scaling": None}, ["rope_parameters"]),
    "smollm3-windows-where-there-is-no-rope": (
        "smollm3-tiny",
        {"use_sliding_window": True, "sliding_window": 20, "no_rope_layer_interval": 2},
        ["layer_types", "no_rope_layers", "rope_parameters"],
    ),
    "mistral-small-3": (
        "ministral3-tiny",
        {"model_type": "mistral", "rope_theta": 1e9},
        ["rope_parameters"],
    ),
    "mixtral-top-3-with-a-window": (
        "mixtral-tiny",
        {"num_experts_per_tok": 3, "sliding_window": 20},
        ["rope_parameters"],
    ),
    "qwen3-moe-not-renormalised": (
        "qwen3-moe-tiny",
        {"num_experts": 8, "norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 20},
        ["num_local_experts"],
    ),
    "glm4-moe-one-group": (
        "glm4-moe-tiny",
        {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "rope_theta": 5e4},
        ["rope_parameters"],
    ),
    "gpt-oss-defaults-and-a-lower-limit": (
        "gpt-oss-tiny",
        {"swiglu_limit": 3.0},
        ["rope_parameters", "layer_types", "swiglu_alpha"],
    ),
    "granite-hybrid-with-rope": (
        "granite-hybrid-tiny",
        {"position_embedding_type": "rope", "layer_types": ["attention"] * 2},
        [],
    ),
    "qwen3.5-as-published-with-yarn": (
        "qwen3.5-tiny",
        {
            "full_attention_interval": 4,
            "attn_output_gate": True,
            "mamba_ssm_dtype": "float32",
            "mtp_num_hidden_layers": 1,
            "mlp_only_layers": [],
            "rope_parameters": rope(
                1e7,
                "yarn",
                factor=4.0,
                original_max_position_embeddings=128,
                mrope_section=[11, 11, 10],
                mrope_interleaved=True,
            ),
        },
        ["layer_types", "head_dim", "linear_conv_kernel_dim"],
    ),
    "qwen3-next-as-transformers-4-wrote-it": (
        "qwen3-next-tiny",
        {"full_attention_interval": 2, "rope_theta": 1e7, "rope_scaling": None, "partial_rotary_factor": 0.5},
        ["layer_types", "rope_parameters", "norm_topk_prob"],
    ),
}


def load(folder, **options):
    is_wrapped = "text_config" in json.loads((folder / "config.json").read_text())
    auto = AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM
    return auto.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32, **options).float().eval()


def prompts(base):
    return json.loads((HERE / base / "expected.json").read_text(encoding="utf-8"))["cases"]


def reference(base, changes, removed):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(HERE / base, Path(scratch, base)))
        config = json.loads((folder / "config.json").read_text())
        text = config.get("text_config", config)
        text.update(changes)
        for key in removed:
            del text[key]
        (folder / "config.json").write_text(json.dumps(config))
        case = greedy(load(folder), prompts(base)[-1]["prompt_token_ids"], NEW_TOKENS)
    assert case["logprobs"] != prompts(base)[-1]["logprobs"], "the edit changes nothing"
    assert min(case["margins"]) > 1e-3
    return {"base": base, "set": changes, "remove": removed, "case": case}


def to_fp8_blocks(name, weight):
    """As in Qwen's releases. The blocks are first made to differ in size, so that a wrong scale shows."""
    if not name.endswith(("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")):
        return {name: weight}
    blocks = weight.float().reshape(len(weight) // 128, 128, -1, 128)
    blocks = blocks * torch.empty(len(blocks), 1, blocks.shape[2], 1).uniform_(0.6, 1.4)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).reshape(weight.shape).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}


def to_mxfp4(name, weight):
    """As in OpenAI's releases: [experts, out, groups, 16] bytes, with the earlier code in the low bits."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}
    groups = weight.float().transpose(1, 2).unflatten(2, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().round()
    scaled = groups / 2**exponents
    codes = ((scaled.abs()[..., None] - FP4_MAGNITUDES).abs().argmin(-1) + 8 * (scaled < 0)).to(torch.uint8)
    blocks = codes[..., ::2] | codes[..., 1::2] << 4
    return {
        f"{name}_blocks": blocks.contiguous(),
        f"{name}_scales": (exponents[..., 0] + 127).to(torch.uint8).contiguous(),
    }


def make_quantised(name, base, family, options, quantise, settings, dequantising):
    """The reference is transformers' own dequantisation of the files that are written here."""
    folder = HERE / name
    torch.manual_seed(107)
    ids = {"bos_token_id": None, "eos_token_id": 639, "pad_token_id": 637}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **options, **ids))
    randomise(model, [637, 638, 639])
    model.to(torch.bfloat16).save_pretrained(folder)
    tensors = {}
    for item in load_file(folder / "model.safetensors").items():
        tensors |= quantise(*item)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"quantization_config": settings})

    model = load(folder, quantization_config=dequantising)
    cases = [greedy(model, case["prompt_token_ids"], NEW_TOKENS) for case in prompts(base)]
    assert min(min(case["margins"]) for case in cases) > 1e-3
    reference = "transformers, dequantised to float32, eager attention"
    write_json(folder / "expected.json", {"base": base, "reference": reference, "versions": versions(), "cases": cases})


if __name__ == "__main__":
    variants = {name: reference(*variant) for name, variant in VARIANTS.items()}
    write_json(HERE / "family-variants.json", {"versions": versions(), "variants": variants})
    make_quantised(
        "qwen3-moe-fp8-blocks",
        "qwen3-moe-tiny",
        "qwen3_moe",
        shape(2, 256, 4, 2, 256, 640, head_dim=64, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=256,
              norm_topk_prob=True, decoder_sparse_step=2, tie_word_embeddings=True, rope_parameters=rope(1e6)),
        to_fp8_blocks,
        {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128],
         "modules_to_not_convert": ["lm_head", "model.layers.1.mlp.gate"]},
        FineGrainedFP8Config(dequantize=True),
    )  # fmt: skip
    make_quantised(
        "gpt-oss-mxfp4",
        "gpt-oss-tiny",
        "gpt_oss",
        shape(2, 192, 2, 1, 192, 640, num_local_experts=5, num_experts_per_tok=2, sliding_window=20,
              layer_types=[LOCAL, FULL], tie_word_embeddings=True, rope_parameters=rope(150000.0)),
        to_mxfp4,
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router",
                                                             "model.embed_tokens", "lm_head"]},
        Mxfp4Config(dequantize=True),
    )  # fmt: skip
    make_quantised(
        "qwen3.5-fp8-blocks",
        "qwen3.5-tiny",
        "qwen3_5_moe_text",
        qwen3_5([LINEAR, FULL], 128, 2, 1, 640, head_dim=128, num_experts=2, num_experts_per_tok=1,
                moe_intermediate_size=128, shared_expert_intermediate_size=128, tie_word_embeddings=True,
                **delta_net(2, 4, 64, 64)),
        to_fp8_blocks,
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128],
         "modules_to_not_convert": ["lm_head", "conv1d", "in_proj_a", "in_proj_b", "shared_expert_gate",
                                    "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]},
        FineGrainedFP8Config(dequantize=True),
    )  # fmt: skip
