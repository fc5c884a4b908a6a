"""Detects a checkpoint that stores a separate head, although its config.json ties the head to the embedding."""

import logging
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from jaxserve.checkpoint.quantization.detect import has_quantized_tensors, with_quantization
from jaxserve.checkpoint.tensors import FLOATS, CheckpointReader
from jaxserve.models.model_config import ModelConfig

log = logging.getLogger("jaxserve")

_NUMBERS_PER_READ = 2**22


def untie_stored_head(model: ModelConfig, tensors: CheckpointReader, folder: Path) -> ModelConfig:
    """As in transformers, a stored head that differs from the embedding is used. An equal one is never loaded."""
    spec = model.spec
    if not (spec.tie_word_embeddings and _has_separate_head(tensors, spec.head_module, spec.embedding)):
        return model
    log.info(
        "config.json has tie_word_embeddings, but the checkpoint has a different %s, which is used", spec.head_module
    )
    untied = replace(model, spec=replace(spec, tie_word_embeddings=False))
    return with_quantization(untied, folder, model.weight_format.quantization)


def _has_separate_head(tensors: CheckpointReader, head_module: str, embedding_module: str) -> bool:
    if has_quantized_tensors(head_module, tensors.headers):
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
    vocab_size, hidden_size = head.shape
    rows_per_read = max(_NUMBERS_PER_READ // max(hidden_size, 1), 1)
    for start in range(0, vocab_size, rows_per_read):
        rows = (slice(start, min(start + rows_per_read, vocab_size)),)
        if not _are_equal(tensors.read(head_name, rows), tensors.read(embedding_name, rows)):
            return True
    return False


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    if first.dtype == second.dtype:  # NumPy compares 16-bit floats far more slowly than their bytes.
        return first.tobytes() == second.tobytes()
    return np.array_equal(first.astype(np.float32), second.astype(np.float32))
