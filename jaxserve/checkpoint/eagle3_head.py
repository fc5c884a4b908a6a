"""Opens the tensors of an EAGLE-3 head, and checks what its config.json cannot show."""

from pathlib import Path

from msgspec.structs import replace

from jaxserve.checkpoint.open import check_tensors, open_tensors
from jaxserve.checkpoint.tensors import CheckpointReader
from jaxserve.models.model_config import ModelConfig


def open_head_tensors(
    folder: Path, head: ModelConfig, target_folder: Path, target: ModelConfig
) -> tuple[CheckpointReader, ModelConfig]:
    """Returns the head's tensors, and the head as they show it to be."""
    assert head.spec.eagle
    checkpoint = open_tensors(folder)
    has_embedding = f"{head.spec.embedding}.weight" in map(head.spec.own_name, checkpoint.headers)
    head = replace(head, spec=replace(head.spec, eagle=replace(head.spec.eagle, has_embedding=has_embedding)))
    return checkpoint, check_tensors(checkpoint, head)
