"""Finds a head of its own in a checkpoint whose config.json ties the head to the embedding."""

import logging
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from jaxserve.checkpoint.orbax.reader import Converted
from jaxserve.checkpoint.quantization.detect import with_quantization
from jaxserve.checkpoint.tensors import FLOATS, Safetensors
from jaxserve.models.spec import ModelConfig

log = logging.getLogger("jaxserve")

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_QUANTISED_HEADS = ("lm_head.qweight", "lm_head.weight_packed", "lm_head.weight_scale")
_NUMBERS_A_READ = 2**22


def untie_stored_head(model: ModelConfig, tensors: Safetensors | Converted, folder: Path) -> ModelConfig:
    """As in transformers, a stored head that differs from the embedding is used. An equal one is never loaded."""
    if not (model.tied_embeddings and _has_own_head(tensors)):
        return model
    log.info("config.json has tie_word_embeddings, but the checkpoint has a different lm_head, which is used")
    return with_quantization(replace(model, tied_embeddings=False), folder, model.quantization)


def _has_own_head(tensors: Safetensors | Converted) -> bool:
    if any(name in tensors.headers for name in _QUANTISED_HEADS):
        return True
    head = tensors.headers.get(_HEAD)
    embedding = tensors.headers.get(_EMBEDDING)
    if not (head and embedding):
        return False
    comparable = head.shape == embedding.shape and head.dtype in FLOATS and embedding.dtype in FLOATS
    if not comparable or len(head.shape) != 2:
        return True  # The check of the headers then names what is wrong.
    vocab, width = head.shape
    step = max(_NUMBERS_A_READ // max(width, 1), 1)
    for first in range(0, vocab, step):
        rows = (slice(first, min(first + step, vocab)),)
        if not _are_equal(tensors.read(_HEAD, rows), tensors.read(_EMBEDDING, rows)):
            return True
    return False


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    if first.dtype == second.dtype:  # NumPy compares 16-bit floats far more slowly than their bytes.
        return first.tobytes() == second.tobytes()
    return np.array_equal(first.astype(np.float32), second.astype(np.float32))
