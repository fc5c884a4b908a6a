"""Write variants.json, the reference outputs for edited configs, and the checkpoint `llama-odd`.

python make_variants.py        # in the "current" environment that make_checkpoints.py describes
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from make_checkpoints import NEW_TOKENS, greedy, load_float32, randomise, shape, versions, write_json
from transformers import AutoConfig, AutoModelForCausalLM

HERE = Path(__file__).parent
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"factor": 4.0, "low_freq_factor": 2.0, "high_freq_factor": 8.0, "original_max_position_embeddings": 128}

# name: (base, keys of config.json to set, keys to remove)
VARIANTS = {
    "linear-rope-by-type": ("mistral-tiny", {"rope_scaling": {"type": "linear", "factor": 4.0}}, []),
    "linear-rope-parameters": (
        "qwen3-tiny",
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5000.0}},
        [],
    ),
    "llama3-rope-scaling": (
        "llama3-tiny",
        {"rope_theta": 20000.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        ["rope_parameters", "head_dim"],
    ),
    "yarn-rope-scaling": ("qwen2-tiny", {"rope_scaling": {"type": "yarn", **YARN}}, []),
    "yarn-with-every-option": (
        "qwen3-tiny",
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 10000.0,
                "beta_fast": 8,
                "beta_slow": 2,
                **YARN,
                "truncate": False,
                "mscale": 1.5,
                "mscale_all_dim": 0.5,
            }
        },
        [],
    ),
    "yarn-attention-factor": (
        "qwen2-tiny",
        {"rope_scaling": {"rope_type": "yarn", "attention_factor": 0.8, **YARN}},
        [],
    ),
    "window-off": ("mistral-tiny", {"sliding_window": None}, []),
    "window-from-layer-one": ("qwen2-tiny", {"use_sliding_window": True}, []),
    "window-by-layer-types": (
        "qwen3-tiny",
        {"use_sliding_window": True, "sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
        [],
    ),
    "odd-shapes-and-biases": ("llama-odd", {}, []),
    "tied-with-a-head-of-its-own": ("qwen3-tiny", {"tie_word_embeddings": True, "rms_norm_eps": 0.01}, []),
    "original-length-at-the-top": (
        "qwen2-tiny",
        {"rope_scaling": {"type": "yarn", **YARN}, "original_max_position_embeddings": 32},
        [],
    ),
    "yarn-with-the-default-length": (
        "qwen2-tiny",
        {"rope_scaling": {"type": "yarn", "factor": 4.0}},
        ["max_position_embeddings"],
    ),
    "empty-rope-scaling": (
        "qwen3-tiny",
        {"rope_scaling": {}, "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 5000.0}},
        [],
    ),
    "mistral-named-llama": ("mistral-tiny", {"architectures": ["LlamaForCausalLM"], "sliding_window": 20}, []),
}


def make_odd():
    """One KV head, every bias, and a head count, MLP width and vocabulary that are all prime."""
    torch.manual_seed(105)
    sizes = shape(2, 72, 3, 1, 101, 643, head_dim=20, attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes, bos_token_id=634, eos_token_id=639))
    randomise(model, list(range(634, 643)))
    model.save_pretrained(HERE / "llama-odd")


def reference(base, changes, removed):
    prompts = json.loads((HERE / ("llama3-tiny" if base == "llama-odd" else base) / "expected.json").read_text())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(HERE / base, Path(scratch, base)))
        config = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in removed}))
        case = greedy(load_float32(folder), prompts["cases"][-1]["prompt_token_ids"], NEW_TOKENS)
    assert case["token_ids"] != prompts["cases"][-1]["token_ids"], "the edit changes nothing"
    assert min(case["margins"]) > 1e-3
    return {"base": base, "set": changes, "remove": removed, "case": case}


def repetition(penalty, bias):
    """Greedy tokens for llama3-tiny's long prompt, by transformers' own processors: bias first, as in vLLM."""
    prompt = json.loads((HERE / "llama3-tiny" / "expected.json").read_text())["cases"][-1]["prompt_token_ids"]
    options = {
        "repetition_penalty": penalty,
        "sequence_bias": [[[token], value] for token, value in bias.items()] or None,
    }
    ids = load_float32(HERE / "llama3-tiny").generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, **options)
    return {"repetition_penalty": penalty, "logit_bias": bias, "token_ids": ids[0, len(prompt) :].tolist()}


if __name__ == "__main__":
    make_odd()
    variants = {name: reference(*variant) for name, variant in VARIANTS.items()}
    write_json(
        HERE / "variants.json",
        {"versions": versions(), "variants": variants, "repetition": [repetition(0.5, {}), repetition(1.8, {7: 3.0})]},
    )
