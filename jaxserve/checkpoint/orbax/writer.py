"""Has Orbax write one checkpoint from tensors that are in memory only one at a time."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp

_CHUNK_BYTES = 2**20  # Orbax makes a chunk about square, so a share of rows or of columns reads little besides itself.


@dataclass
class _UnreadTensor:
    """Stands for a tensor in the tree that Orbax saves."""

    name: str


class _OneByOneHandler(ocp.type_handlers.NumpyHandler):  # type: ignore[misc]
    """Reads each tensor only when the one before it has been written."""

    def __init__(self, read: Callable[[str], np.ndarray]) -> None:
        super().__init__(deepcopy_host_arrays=False)
        self._read = read

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> list[Any]:
        for value, info, arg in zip(values, infos, args, strict=True):
            for write in await super().serialize([self._read(value.name)], [info], [arg]):
                try:
                    await asyncio.to_thread(write.result)
                except ValueError as error:  # This is how TensorStore reports a full disk.
                    raise OSError(str(error).partition(" [")[0]) from None
        return []


def write_tensors(folder: Path, names: Sequence[str], read: Callable[[str], np.ndarray]) -> None:
    """Writes the tensors uncompressed: they would shrink by a fifth at best, and every start would pay for it."""
    logging.getLogger("absl").setLevel(logging.ERROR)  # It warns that this registry has no handler for JAX's arrays.
    registry = ocp.type_handlers.create_type_handler_registry((_UnreadTensor, _OneByOneHandler(read)))
    handler = ocp.PyTreeCheckpointHandler(use_zarr3=True, use_compression=False, type_handler_registry=registry)
    tree = {name: _UnreadTensor(name) for name in names}
    save_args = dict.fromkeys(names, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(folder, args=ocp.args.PyTreeSave(tree, save_args=save_args))
    for marker in folder.glob("commit_success.txt"):  # It names the path that was written, which is about to change.
        marker.write_text("committed\n")
