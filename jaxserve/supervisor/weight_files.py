"""Holds the weight files that every engine of a host reads, whichever replica it belongs to."""

from msgspec.structs import replace

from jaxserve.checkpoint.held_files import HeldFiles, WeightsChangedError
from jaxserve.checkpoint.tensors import CheckpointReader
from jaxserve.ipc.messages import Checksums, Start, StartupFailure
from jaxserve.supervisor.shared_weights import SharedWeights


class WeightFiles:
    """The open files of the model and of its draft. There are none with dummy weights."""

    def __init__(self, shared_weights: SharedWeights | None = None) -> None:
        """`shared_weights` has the tensors that have been updated. The caller closes it."""
        self._shared_weights = shared_weights
        self._files: HeldFiles | None = None
        self._draft_files: HeldFiles | None = None
        self.checksum: Checksums | None = None  # That of the weights that this host's first engine loaded.

    @property
    def _all_files(self) -> list[HeldFiles]:
        return [files for files in (self._files, self._draft_files) if files]

    @property
    def descriptors(self) -> list[int]:
        """The descriptor of the updated tensors, then the model's, and then the draft's."""
        of_files = [descriptor for files in self._all_files for descriptor in files.descriptors.values()]
        return [self._shared_weights.descriptor, *of_files] if self._shared_weights else of_files

    def keep(self, tensors: CheckpointReader | None, draft_tensors: CheckpointReader | None) -> None:
        """Takes over the files that these readers have open. They stay open until `close`."""
        self._files = tensors.files if tensors else None
        self._draft_files = draft_tensors.files if draft_tensors else None

    def add_to(self, start: Start) -> Start:
        """Returns the message with a description of the files, and with the checksum that they must have."""
        if self._shared_weights:
            start = replace(start, updated_weights=self._shared_weights.current)
        if self._draft_files:
            start = replace(start, draft_folder=str(self._draft_files.folder), draft_files=self._draft_files.stamps)
        if self._files:
            start = replace(start, folder=str(self._files.folder), files=self._files.stamps, checksum=self.checksum)
        return start

    def find_change(self) -> StartupFailure | None:
        """Returns the failure to report if a file has been written to since it was opened."""
        for files in self._all_files:
            if modified_file := files.first_modified():
                error = WeightsChangedError(modified_file)
                return StartupFailure(error.problem, error.fix, final=True)
        return None

    def close(self) -> None:
        for files in self._all_files:
            files.close()
        self._files = None
        self._draft_files = None
