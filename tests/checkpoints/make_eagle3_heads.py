"""Writes the tiny EAGLE-3 heads, each with the draft logits that the `speculators` package computes for it.

It needs PyTorch, transformers and speculators. Run it from this folder, so that each config names its target by a
relative path.
"""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path

import torch
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.models.eagle3.data import shift_batch
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3Config

DRAFT_VOCAB_SIZE = 75
NUM_STEPS = 4
PROMPT_LENGTH = 21
SIZES = {"vocab_size": 640, "intermediate_size": 32, "head_dim": 16, "max_position_embeddings": 64}


def make_head(target_name, layer_config, **options):
    layer_config._attn_implementation = "eager"
    speculators_config = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
        default_proposal_method="greedy",
        verifier=VerifierConfig.from_pretrained(target_name),
    )
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer_config,
        draft_vocab_size=DRAFT_VOCAB_SIZE,
        speculators_config=speculators_config,
        **options,
    )
    head = Eagle3DraftModel(config).eval()
    if config.target_hidden_size:  # The package computes such a head, but does not size this layer for it.
        head.fc = torch.nn.Linear(3 * config.target_hidden_size, layer_config.hidden_size, bias=False)

    for parameter in head.parameters():
        noise = torch.randn(parameter.shape)
        values = 1 + 0.3 * noise if parameter.ndim == 1 else 1.5 * noise / parameter.shape[1] ** 0.5
        parameter.data = values.bfloat16().half().float()  # These survive being saved in either type.
    target_ids = torch.randperm(layer_config.vocab_size)[:DRAFT_VOCAB_SIZE].sort().values
    is_drafted = torch.zeros(layer_config.vocab_size, dtype=torch.bool)
    is_drafted[target_ids] = True
    head.load_vocab_mappings(is_drafted, target_ids - torch.arange(DRAFT_VOCAB_SIZE))
    return head


def run_target(target, prompt, layer_ids):
    """Returns the greedy next token, and the features of each token of the prompt."""
    before_norm = []
    hook = target.model.norm.register_forward_pre_hook(lambda _, inputs: before_norm.append(inputs[0]))
    output = target(torch.tensor([prompt]), output_hidden_states=True)
    hook.remove()
    streams = [*output.hidden_states[:-1], before_norm[0]]  # The last of transformers' own is after the norm.
    return int(output.logits[0, -1].argmax()), torch.cat([streams[index][0] for index in layer_ids], dim=-1)


def run_head(head, token_ids, features):
    """Returns the logits of each draft step after the prompt, by the package's forward pass for training."""
    length = len(features) + NUM_STEPS + 1
    padded_features = torch.zeros(length, features.shape[1])
    padded_features[: len(features)] = features
    batch = shift_batch(
        {
            "input_ids": torch.tensor(token_ids + [0] * (length - len(token_ids))),
            "hidden_states": padded_features,
            "verifier_last_hidden_states": padded_features,
            "loss_mask": torch.ones(length),
            "lengths": torch.tensor([length]),
            "position_ids": torch.arange(length),
        }
    )
    steps = []
    hook = head.lm_head.register_forward_hook(lambda _, inputs, logits: steps.append(logits[0, len(features) - 1]))
    head(
        hidden_states=batch["hidden_states"][None],
        input_ids=batch["input_ids"][None],
        document_ids=torch.zeros(1, length - 1, dtype=torch.long),
        position_ids=batch["position_ids"][None],
        ttt_steps=NUM_STEPS,
    )
    hook.remove()
    return steps


def reference(head, target, target_name):
    cases = json.loads(Path(target_name, "expected.json").read_text(encoding="utf-8"))["cases"]
    prompt = cases[2]["prompt_token_ids"][:PROMPT_LENGTH]
    next_token, features = run_target(target, prompt, head.target_layer_ids)
    drafts = []
    for step in range(NUM_STEPS):  # Each pass is teacher-forced with the drafts so far.
        logits = run_head(head, [*prompt, next_token, *drafts], features)
        row = int(logits[step].argmax())
        drafts.append(row + int(head.d2t[row]))
    return {
        "target": target_name,
        "versions": {name: version(name) for name in ("speculators", "transformers", "torch")},
        "prompt_token_ids": prompt,
        "next_token_id": next_token,
        "draft_token_ids": drafts,
        "draft_logits": [[round(float(value), 5) for value in row] for row in logits],
    }


def write_expected(folder, expected):
    Path(folder, "config.py").unlink(missing_ok=True)  # The package saves a copy of its own code.
    Path(folder, "expected.json").write_text(json.dumps(expected) + "\n")


def load_target(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")


def write_usual_head():
    target = load_target("llama3-tiny")
    layer_config = LlamaConfig(
        hidden_size=256, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2, rms_norm_eps=1e-5, **SIZES
    )
    head = make_head("llama3-tiny", layer_config, norm_before_residual=True, eagle_aux_hidden_state_layer_ids=[1, 2, 3])
    head.embed_tokens.weight.data = target.model.embed_tokens.weight.data.clone()  # As training leaves it.
    expected = reference(head, target, "llama3-tiny")
    head.bfloat16().save_pretrained("eagle3-tiny")
    write_expected("eagle3-tiny", expected)


def write_qwen3_head():
    layer_config = Qwen3Config(
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        rope_parameters={"rope_type": "default", "rope_theta": 1000.0},
        **SIZES,
    )
    options = {"norm_before_residual": False, "fc_norm": True, "norm_output": True, "embed_requires_grad": True}
    head = make_head("qwen3-tiny", layer_config, eagle_aux_hidden_state_layer_ids=[1, 2], **options)
    expected = reference(head, load_target("qwen3-tiny"), "qwen3-tiny")
    head.bfloat16().save_pretrained("eagle3-qwen3-tiny")
    write_expected("eagle3-qwen3-tiny", expected)


def write_original_head():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, **SIZES}
    options = {"target_hidden_size": 256, "norm_before_residual": False, "eagle_aux_hidden_state_layer_ids": [1, 2, 3]}
    head = make_head("llama3-tiny", LlamaConfig(**sizes), **options)
    expected = reference(head, load_target("llama3-tiny"), "llama3-tiny")

    tensors = head.half().state_dict()
    for name in list(tensors):
        tensor = tensors.pop(name)
        if not name.startswith("verifier_"):
            tensors[name.replace("layers.0.", "midlayer.")] = tensor
    # Trainers leave tensors that are views of one buffer, and may leave one that is not in row-major order.
    gate_and_up = ("midlayer.mlp.gate_proj.weight", "midlayer.mlp.up_proj.weight")
    tensors.update(zip(gate_and_up, torch.cat([tensors[name] for name in gate_and_up]).chunk(2), strict=True))
    tensors["lm_head.weight"] = tensors["lm_head.weight"].T.contiguous().T
    expected["sha256"] = {name: hashlib.sha256(value.numpy().tobytes()).hexdigest() for name, value in tensors.items()}

    folder = Path("eagle3-original-tiny")
    folder.mkdir(exist_ok=True)
    torch.save(tensors, folder / "pytorch_model.bin")
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "float16", **sizes}
    config |= {"draft_vocab_size": DRAFT_VOCAB_SIZE, "target_hidden_size": 256}
    config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2], "use_aux_hidden_state": True}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    write_expected(folder, expected)


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        write_usual_head()
        write_qwen3_head()
        write_original_head()
