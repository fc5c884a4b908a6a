"""Finds a head of its own in a checkpoint whose config.json ties the head to the embedding."""

import logging
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from jaxserve.checkpoint.orbax.reader import Converted
from jaxserve.checkpoint.quantization.detect import with_quantization
from jaxserve.checkpoint.tensors import FLOATS, Safetensors
from jaxserve.models.model_config import ModelConfig

log = logging.getLogger("jaxserve")

_QUANTISED_FIELDS = ("qweight", "weight_packed", "weight_scale")
_NUMBERS_A_READ = 2**22


def untie_stored_head(model: ModelConfig, tensors: Safetensors | Converted, folder: Path) -> ModelConfig:
    """As in transformers, a stored head that differs from the embedding is used. An equal one is never loaded."""
    spec = model.spec
    if not (spec.tie_word_embeddings and _has_own_head(tensors, spec.head_module, spec.embedding)):
        return model
    log.info(
        "config.json has tie_word_embeddings, but the checkpoint has a different %s, which is used", spec.head_module
    )
    untied = replace(model, spec=replace(spec, tie_word_embeddings=False))
    return with_quantization(untied, folder, model.weight_format.quantization)


def _has_own_head(tensors: Safetensors | Converted, head_module: str, embedding_module: str) -> bool:
    if any(f"{head_module}.{field}" in tensors.headers for field in _QUANTISED_FIELDS):
        return True
    head_name = f"{head_module}.weight"
    embedding_name = f"{embedding_module}.weight"
    head = tensors.headers.get(head_name)
    embedding = tensors.headers.get(embedding_name)
    if not (head and embedding):
        return False
    comparable = head.shape == embedding.shape and head.dtype in FLOATS and embedding.dtype in FLOATS
    if not comparable or len(head.shape) != 2:
        return True  # The check of the headers then names what is wrong.
    vocab, width = head.shape
    step = max(_NUMBERS_A_READ // max(width, 1), 1)
    for first in range(0, vocab, step):
        rows = (slice(first, min(first + step, vocab)),)
        if not _are_equal(tensors.read(head_name, rows), tensors.read(embedding_name, rows)):
            return True
    return False


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    if first.dtype == second.dtype:  # NumPy compares 16-bit floats far more slowly than their bytes.
        return first.tobytes() == second.tobytes()
    return np.array_equal(first.astype(np.float32), second.astype(np.float32))
