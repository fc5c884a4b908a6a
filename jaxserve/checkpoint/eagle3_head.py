"""Checks what only the tensors of an EAGLE-3 head can show, and finds the ones that it takes from its target."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from jaxserve.checkpoint.open import check_tensors, open_head_tensors
from jaxserve.checkpoint.renamed import RenamedTensors
from jaxserve.checkpoint.tensors import CheckpointReader, TensorSource
from jaxserve.errors import StartupError
from jaxserve.models.eagle3_config import ANOTHER_HEAD
from jaxserve.models.model_config import ModelConfig

# Two embeddings are compared in this many places, evenly spaced, and by this many rows in each.
_NUM_SAMPLES = 16
_ROWS_PER_SAMPLE = 8


def open_checked_head(folder: Path, head: ModelConfig) -> tuple[CheckpointReader, ModelConfig]:
    """Returns the head's tensors, and the head as they show it to be."""
    spec = head.spec
    assert spec.eagle
    checkpoint = open_head_tensors(folder)
    modules = {spec.own_name(name).rpartition(".")[0] for name in checkpoint.headers}
    # A head can do without these two only where the target's have the right shape.
    is_as_wide_as_target = spec.hidden_size == spec.eagle.feature_size
    can_borrow_head = is_as_wide_as_target and not spec.eagle.target_offsets
    head = _with_eagle(
        head,
        has_embedding=spec.embedding in modules or not is_as_wide_as_target,
        borrows_head=can_borrow_head and spec.head_module not in modules,
    )
    head = check_tensors(checkpoint, head)
    if spec.eagle.target_offsets:
        _check_offsets(checkpoint.read(spec.eagle.target_offsets, ()), spec.vocab_size, folder)
    return checkpoint, head


def share_with_target(
    head: ModelConfig, head_tensors: CheckpointReader, target: ModelConfig, target_tensors: CheckpointReader
) -> ModelConfig:
    """Returns the head without its embedding if that is a copy of the target's, as in most heads. It saves memory."""
    eagle = head.spec.eagle
    assert eagle
    scheme = target.weight_format.schemes.get(target.spec.head_module)
    if eagle.borrows_head and scheme and scheme.layout != "float":
        problem = f"the EAGLE-3 head in {head_tensors.files.folder} has no lm_head, and the model's is quantised"
        raise StartupError(problem, f"a checkpoint of the model with a plain {target.spec.head_module}")
    if not eagle.has_embedding or head.spec.hidden_size != target.spec.hidden_size:
        return head
    own_rows = _sample_embedding(head, head_tensors)
    target_rows = _sample_embedding(target, target_tensors)
    is_copy = np.allclose(own_rows, target_rows, rtol=2**-8, atol=2**-24)  # It may have another 16-bit type.
    return _with_eagle(head, has_embedding=not is_copy)


class HeadWithTargetRows:
    """The tensors of a head that has no `lm_head`. Reads of that one go to the target's checkpoint."""

    def __init__(self, head_tensors: TensorSource, target_tensors: TensorSource, target: ModelConfig) -> None:
        assert target.draft
        spec = target.spec
        self._head_tensors = head_tensors
        self._target_tensors = RenamedTensors(target_tensors, target)
        self._own_name = f"{target.draft.spec.head_module}.weight"
        self._target_name = f"{spec.embedding if spec.tie_word_embeddings else spec.head_module}.weight"

    def read(self, name: str, index: tuple[slice, ...], out: np.ndarray | None = None) -> np.ndarray:
        if name == self._own_name:
            return self._target_tensors.read(self._target_name, index, out)
        return self._head_tensors.read(name, index, out)


def _with_eagle(head: ModelConfig, **changes: bool) -> ModelConfig:
    assert head.spec.eagle
    eagle = replace(head.spec.eagle, **changes)
    return replace(head, spec=replace(head.spec, eagle=eagle))


def _check_offsets(offsets: np.ndarray, vocab_size: int, folder: Path) -> None:
    target_ids = np.arange(len(offsets)) + offsets
    [bad_rows] = np.nonzero((target_ids < 0) | (target_ids >= vocab_size))
    if len(bad_rows):
        row = bad_rows[0]
        problem = f"d2t in {folder} maps the draft token {row} to {target_ids[row]}"
        raise StartupError(f"{problem}, but the model has {vocab_size} tokens", ANOTHER_HEAD)


def _sample_embedding(model: ModelConfig, checkpoint: CheckpointReader) -> np.ndarray:
    tensors = RenamedTensors(checkpoint, model)
    vocab_size = model.spec.vocab_size
    samples = []
    for start in range(0, vocab_size, max(vocab_size // _NUM_SAMPLES, 1)):
        rows = slice(start, min(start + _ROWS_PER_SAMPLE, vocab_size))
        samples.append(tensors.read(f"{model.spec.embedding}.weight", (rows,)))
    return np.concatenate(samples).astype(np.float32)
