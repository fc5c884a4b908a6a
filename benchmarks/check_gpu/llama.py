"""The model that is timed, with made-up weights, and the least time that the hardware needs for its work."""

import json
from pathlib import Path

from check_gpu import ROOT
from check_gpu.check import Check
from jaxserve.models.model_config import ModelConfig
from jaxserve_sharding.gpus import Gpu

CHECKPOINTS = ROOT / "tests" / "checkpoints"
_TOY_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
}
_BYTES_PER_ELEMENT = 2


def model_folder(check: Check) -> Path:
    """Returns a folder with only Llama-3.1-8B's config.json, which is shrunk at toy size."""
    return _shape_folder(check, "llama-3.1-8b-shape", _TOY_SIZES)


def head_folder(check: Check) -> Path:
    """Does the same for an EAGLE-3 head of the size of those that are published for it."""
    return _shape_folder(
        check, "eagle3-llama-3.1-8b-shape", _TOY_SIZES | {"num_hidden_layers": 1, "draft_vocab_size": 64}
    )


def _shape_folder(check: Check, name: str, toy_sizes: dict[str, int]) -> Path:
    if not check.toy:
        return CHECKPOINTS / name
    config = json.loads((CHECKPOINTS / name / "config.json").read_text())
    folder = check.scratch / name
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | toy_sizes))
    return folder


def least_seconds(model: ModelConfig, gpu: Gpu, *, streams: int, context: float, new_tokens: int = 1) -> float:
    """Returns the least time of a step in which each stream computes `new_tokens` and samples one token.

    The step must read the weights and each context's KV once, and do its arithmetic. The slower of the two decides.
    """
    spec = model.spec
    head = spec.vocab_size * spec.hidden_size
    body = sum(rows * columns for name, (rows, columns) in model.linear_shapes().items() if name != spec.head_module)
    kv_width = sum(attention.num_kv_heads * attention.head_dim for attention in spec.attention_layers())
    bytes_read = (body + head + streams * context * 2 * kv_width) * _BYTES_PER_ELEMENT

    visible_pairs = new_tokens * (context - new_tokens / 2)
    query_width = sum(attention.num_heads * attention.head_dim for attention in spec.attention_layers())
    operations = 2 * streams * (new_tokens * body + head + 2 * visible_pairs * query_width)
    return max(bytes_read / (gpu.bandwidth * 1e9), operations / (gpu.teraflops * 1e12))
