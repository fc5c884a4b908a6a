"""Opens a folder's weights, whichever form they are in."""

import logging
from pathlib import Path

from jaxserve.architecture import Architecture
from jaxserve.checkpoint.converted import Converted, is_converted
from jaxserve.checkpoint.hub import Source
from jaxserve.checkpoint.tensors import Safetensors, check_headers, weight_files
from jaxserve.models.weights import published_shapes

log = logging.getLogger("jaxserve")

Stored = Safetensors | Converted


def open_tensors(folder: Path) -> Stored:
    return Converted(folder) if is_converted(folder) else Safetensors(folder)


def fetch_tensors(source: Source, model: Architecture) -> Stored:
    """Downloads them if need be, and checks their headers against the model."""
    source.fetch(weight_files(source.folder))
    tensors = open_tensors(source.folder)
    if unused := check_headers(source.folder, tensors.headers, published_shapes(model)):
        log.warning("config.json has no use for %d of the checkpoint's tensors, such as %s", len(unused), unused[0])
    return tensors
