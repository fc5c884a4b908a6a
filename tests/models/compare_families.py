"""Compares jaxserve with transformers, which needs PyTorch. `scripts/check-release families` runs it.

python -m tests.models.compare_families shapes [COUNT]    random sizes, options and layouts of every newer family
python -m tests.models.compare_families real              published models, through the whole engine
"""

import gc
import json
import random
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from jaxserve import LLM
from tests.support import models
from tests.support.checkpoints import CHECKPOINTS

sys.path.insert(0, str(CHECKPOINTS))
from make_checkpoints import greedy, shape
from make_families import FULL, LINEAR, LOCAL, VISION, delta_net, randomise, rope

TOLERANCE = 1e-3
REAL_MODELS = ("ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B")
# Granite's own has today's date. On some days its router then meets a tie, which rounding decides.
SYSTEM_MESSAGE = {"role": "system", "content": "You are a helpful assistant."}
QUESTIONS = (
    "What is the capital of Australia?",
    "Write a Python function that reverses a string.",
    "用一句话介绍长城。",
)


def random_options(family, rng):
    """Returns a family's name in transformers, and the options of its text model."""
    pick = rng.choice
    layers, kv_heads = rng.randint(2, 4), pick([1, 2, 3])
    heads, head_dim = kv_heads * pick([1, 2, 5]), pick([8, 16, 24, 40])
    options = shape(layers, heads * head_dim, heads, kv_heads, pick([24, 50, 128]), pick([97, 256]))
    options |= {"tie_word_embeddings": pick([True, False]), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    layer_types = [pick([LOCAL, FULL]) for _ in range(layers - 1)] + [FULL]
    bias = {"attention_bias": pick([True, False])}
    window = {"sliding_window": pick([None, 7])}
    windows = {"sliding_window": 7, "layer_types": layer_types}
    own_head = {"head_dim": pick([16, 32])}
    top_k = {"num_experts_per_tok": rng.randint(1, 3)}
    experts = top_k | {"num_local_experts": pick([3, 7])}
    granite = bias | {f"{name}_multiplier": rng.uniform(0.2, 1) for name in ("embedding", "attention", "residual")}
    granite |= {"logits_scaling": 2}
    share = pick([0.5, 1.0])
    factors = [[rng.uniform(1, 3) for _ in range(int(head_dim * share) // 2)] for _ in range(2)]
    longrope = rope(1e4, "longrope", partial_rotary_factor=share, short_factor=factors[0], long_factor=factors[1])
    yarn = rope(1e5, "yarn", factor=8.0, original_max_position_embeddings=16, partial_rotary_factor=share)
    gemma = bias | windows | own_head | {"final_logit_softcapping": pick([None, 9.0])}
    gemma4 = gemma | {"hidden_size_per_layer_input": pick([0, 12]), "global_head_dim": pick([16, 48])}
    can_share = set(layer_types[:-1]) == {LOCAL, FULL}
    gemma4 |= {"vocab_size_per_layer_input": 256, "num_kv_shared_layers": int(can_share), "use_double_wide_mlp": True}
    gemma4 |= {"attention_k_eq_v": pick([True, False]), "num_global_key_value_heads": 1}
    gemma4 |= {
        "enable_moe_block": pick([True, False]),
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 20,
    }
    key_heads = pick([1, 2, 3])
    hybrid = bias | own_head | delta_net(key_heads, key_heads * pick([1, 2, 3]), pick([16, 24]), pick([20, 32]))
    hybrid |= {"layer_types": rng.sample([FULL] + [LINEAR] * (layers - 1), layers)}
    hybrid |= {"linear_conv_kernel_dim": pick([2, 4]), "rope_parameters": rope(1e7, partial_rotary_factor=share)}
    hybrid_moe = hybrid | top_k | {"num_experts": 6, "moe_intermediate_size": 20, "shared_expert_intermediate_size": 36}
    by_family = {
        "granite": granite | {"mlp_bias": pick([True, False])},
        "granitemoe": granite | experts,
        "granitemoeshared": granite | experts | {"shared_intermediate_size": pick([0, 36])},
        "granitemoehybrid": granite | top_k | {"num_local_experts": pick([0, 4]), "shared_intermediate_size": 36,
            "layer_types": [FULL] * layers, "mamba_n_heads": 2, "position_embedding_type": pick(["rope", "nope"])},
        "smollm3": bias | {"no_rope_layer_interval": 2, "use_sliding_window": pick([True, False]), "sliding_window": 7},
        "phi3": window | {"original_max_position_embeddings": 256, "rope_parameters": longrope},
        "ministral3": window | own_head,
        "mistral3": window | own_head | {"model_type": pick(["mistral", "ministral3"])},
        "gemma3_text": gemma | {"query_pre_attn_scalar": 20},
        "gemma3": gemma | {"query_pre_attn_scalar": 20},
        "gemma4_text": gemma4,
        "gemma4": gemma4,
        "gemma4_unified_text": gemma | {"global_head_dim": 48, "attention_k_eq_v": True},
        "mixtral": window | experts | own_head,
        "qwen3_moe": bias | top_k | own_head | {"num_experts": 6, "moe_intermediate_size": pick([20, 64]),
            "decoder_sparse_step": pick([1, 2]), "norm_topk_prob": pick([True, False])},
        "glm4_moe": bias | top_k | {"n_routed_experts": 12, "n_group": 3, "topk_group": pick([1, 2, 3]),
            "moe_intermediate_size": 20, "n_shared_experts": pick([1, 2]), "first_k_dense_replace": pick([0, 1]),
            "use_qk_norm": pick([True, False]), "norm_topk_prob": pick([True, False]), "rope_parameters": yarn},
        "gpt_oss": bias | windows | experts | own_head | {"swiglu_limit": pick([2.0, 7.0])},
        "qwen3_5_text": hybrid,
        "qwen3_5": hybrid,
        "qwen3_5_moe_text": hybrid_moe,
        "qwen3_5_moe": hybrid_moe,
        "qwen3_next": hybrid_moe | {"decoder_sparse_step": pick([1, 2]), "norm_topk_prob": pick([True, False])},
    }  # fmt: skip
    return list(by_family) if family is None else options | by_family[family]


@torch.no_grad()
def compare_random_model(family, seed, folder):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    options, auto = random_options(family, rng), AutoModelForCausalLM
    if family in VISION:
        tied = options["tie_word_embeddings"]
        options = {"text_config": options, "vision_config": dict(VISION[family]), "tie_word_embeddings": tied}
        auto = AutoModelForImageTextToText
    config = AutoConfig.for_model(family, **options)
    model = auto.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    randomise(model, [0, 1, 2])
    saving = {"save_original_format": rng.random() < 0.5, "max_shard_size": rng.choice(["50KB", "1GB"])}
    model.save_pretrained(folder, **saving)

    adapter = None
    if rng.random() < 0.4:
        adapter = folder / "adapter"
        linear = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
        targets = [name for name in linear if ".layers." in name]
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.mul_(0.1)
        model.save_pretrained(adapter)

    ids = np.array([rng.randrange(20, 90) for _ in range(40)])
    wanted = model(input_ids=torch.tensor(ids)[None]).logits[0].log_softmax(-1).numpy()
    settings = {
        "devices": rng.randint(1, 5),
        "native": rng.random() < 0.5,
        "enable_expert_parallel": rng.random() < 0.5,
    }
    error = np.abs(models.logprobs(folder, ids, adapter=adapter, max_model_len=256, **settings) - wanted).max()
    print(f"{family}, seed {seed}, {saving | settings}, adapter {bool(adapter)}: off by {error:.2g}", flush=True)
    return error < TOLERANCE


def compare_shapes(count=132):
    jax.config.update("jax_num_cpu_devices", 5)
    families = random_options(None, random.Random())
    results = []
    for seed in range(int(count)):
        with tempfile.TemporaryDirectory() as folder:
            results.append(compare_random_model(families[seed % len(families)], seed, Path(folder)))
    return all(results)


def compare_real_model(name):
    """One model is in memory at a time, since the larger takes 12 GiB in float32."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()
    chats = [[SYSTEM_MESSAGE, {"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]
    cases = [greedy(model, prompt, 24, [tokenizer.eos_token_id]) for prompt in prompts]
    del model
    gc.collect()

    is_right = True
    with LLM(name, dtype="float32", max_model_len=1024, max_num_seqs=4, generation_config="vllm") as llm:
        for chat, case in zip(chats, cases, strict=True):
            reply = llm.generate(chat, temperature=0, max_tokens=24, logprobs=0)
            same_prompt = reply.usage.prompt_tokens == len(case["prompt_token_ids"])
            same_tokens = same_prompt and list(reply.token_ids) == case["token_ids"]
            logprobs = [token.logprob for token in reply.logprobs]
            error = np.abs(np.subtract(logprobs, case["logprobs"])).max() if same_tokens else np.inf
            print(f"{name}: {json.dumps(reply.reasoning + reply.text)}, off by {error:.2g}", flush=True)
            is_right &= error < TOLERANCE
    return is_right


if __name__ == "__main__":
    if sys.argv[1] == "shapes":
        sys.exit(not compare_shapes(*sys.argv[2:]))
    sys.exit(not all([compare_real_model(name) for name in REAL_MODELS]))  # noqa: C419  All of them are to run.
