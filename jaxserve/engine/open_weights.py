"""Opens the weights that an engine loads, of the model and of its draft, from the files that its supervisor holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from jaxserve.checkpoint.dummy import DummyTensors
from jaxserve.checkpoint.eagle3_head import HeadWithTargetRows
from jaxserve.checkpoint.held_files import HeldFiles
from jaxserve.checkpoint.open import open_head_tensors, open_tensors
from jaxserve.checkpoint.tensors import TensorSource
from jaxserve.checkpoint.updates import UpdatedTensors
from jaxserve.checkpoint.verified import VerifiedTensors
from jaxserve.ipc.messages import Checksums, FileStamp, Start
from jaxserve.models.model_config import ModelConfig


@dataclass(frozen=True)
class OpenWeights:
    """A source of tensors for each `WeightLoader`."""

    target: TensorSource
    draft: TensorSource | None
    verified_target: VerifiedTensors | None = None  # These two are None with dummy weights.
    verified_draft: VerifiedTensors | None = None

    def verify(self) -> Checksums | None:
        """Returns the checksums for later engines to expect, or raises WeightsChangedError. Call it after all reads."""
        if not self.verified_target:
            return None
        target_checksum = self.verified_target.verify()
        draft_checksum = self.verified_draft.verify() if self.verified_draft else None
        return Checksums(target_checksum, draft_checksum)


def open_weights(start: Start, descriptors: Sequence[int], dtype: str) -> OpenWeights:
    """`descriptors` are those of `start.updated_weights`, of `start.files` and of `start.draft_files`."""
    if not start.updated_weights:
        return _open(start, descriptors, dtype, lambda checkpoint: checkpoint)
    with_updates = partial(UpdatedTensors, descriptor=descriptors[0], updated=start.updated_weights.tensors)
    return _open(start, descriptors[1:], dtype, with_updates)


def _open(
    start: Start, descriptors: Sequence[int], dtype: str, with_updates: Callable[[TensorSource], TensorSource]
) -> OpenWeights:
    model = start.model_config
    if start.config.load_format == "dummy":
        dummy_draft = DummyTensors(model.draft.checkpoint_shapes(), dtype) if model.draft else None
        return OpenWeights(with_updates(DummyTensors(model.checkpoint_shapes(), dtype)), dummy_draft)

    expected = start.checksum or Checksums()
    num_files = len(start.files)
    target_files = _hold(model, Path(start.folder), start.files, descriptors[:num_files])
    verified = VerifiedTensors(target_files, expected.target)
    target = with_updates(verified)
    if not model.draft:
        return OpenWeights(target, None, verified)

    draft_files = _hold(model.draft, Path(start.draft_folder), start.draft_files, descriptors[num_files:])
    draft = VerifiedTensors(draft_files, expected.draft)
    eagle = model.draft.spec.eagle
    if eagle and eagle.borrows_head:
        return OpenWeights(target, HeadWithTargetRows(draft, target, model), verified, draft)
    return OpenWeights(target, draft, verified, draft)


def _hold(model: ModelConfig, folder: Path, stamps: Sequence[FileStamp], descriptors: Sequence[int]) -> HeldFiles:
    if stamps:
        return HeldFiles(folder, stamps, descriptors)
    checkpoint = open_head_tensors(folder) if model.spec.eagle else open_tensors(folder)
    return checkpoint.files
