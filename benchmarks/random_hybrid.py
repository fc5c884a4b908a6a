"""Writes a checkpoint with the layers of Qwen3.5-0.8B, random weights, and the tokenizer of SmolLM2."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from launch import MODEL
from safetensors.numpy import save_file

from jaxserve.checkpoint.configs import read_model_config

NAME = "random-hybrid"
_SHAPE = Path(__file__).parents[1] / "tests" / "checkpoints" / "qwen3.5-0.8b-shape" / "config.json"


def write(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(hf_hub_download(MODEL, "tokenizer.json"), folder / "tokenizer.json")
    config = json.loads(_SHAPE.read_bytes())["text_config"]
    config |= {"architectures": ["Qwen3_5ForCausalLM"], "tie_word_embeddings": True, "rms_norm_eps": 1e-6}
    config |= {"vocab_size": 49152, "eos_token_id": 2, "max_position_embeddings": 8192}
    (folder / "config.json").write_text(json.dumps(config))

    rng = np.random.default_rng(0)
    tensors = {}
    for name, shape in read_model_config(folder).checkpoint_shapes().items():
        tensor = rng.standard_normal(shape, np.float32) / np.sqrt(shape[-1])
        if "embed_tokens" in name:  # Rows of unlike length keep the best logits apart, so that two servers can agree.
            tensor *= rng.lognormal(0, 0.3, (len(tensor), 1))
        tensors[name] = tensor.astype(ml_dtypes.bfloat16)
    save_file(tensors, folder / "model.safetensors")
    return folder
