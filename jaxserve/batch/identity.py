"""Names a batch job by its input and its model. Each result's id has that name, so a job needs no file of state."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from jaxserve.checkpoint.orbax.reader import MANIFEST
from jaxserve.config.settings import SETTINGS, Config

ID_PREFIX = "batch_req_"
_DIGEST_LENGTH = 12

# The settings of the group "model" belong to a job, except for these, which may change between its runs.
_CHANGEABLE_SETTINGS = ("download_dir", "max_model_len", "max_logprobs")
_CHECKPOINT_FILES = ("config.json", MANIFEST, "*.safetensors", "*.bin")
_SAMPLES_PER_FILE = 64
_SAMPLE_BYTES = 4096


class JobIdentity(NamedTuple):
    input_digest: str
    model_digest: str

    def result_id(self, position: int) -> str:
        return f"{ID_PREFIX}{self.input_digest}_{self.model_digest}_{position}"


def identify_job(input_digest: str, config: Config) -> JobIdentity:
    digest = hashlib.sha256(repr(_model_settings(config)).encode())
    folder = os.path.expanduser(config.model)
    if os.path.isdir(folder):
        digest.update(os.fsencode(os.path.realpath(folder)))
        for pattern in _CHECKPOINT_FILES:
            for path in sorted(filter(Path.is_file, Path(folder).glob(pattern))):
                digest.update(_sample(path))
    else:
        digest.update(os.fsencode(config.model))
    return JobIdentity(input_digest[:_DIGEST_LENGTH], digest.hexdigest()[:_DIGEST_LENGTH])


def _model_settings(config: Config) -> list[tuple[str, object]]:
    """Defaults are left out, so that a job outlasts an upgrade that adds a setting."""
    settings: list[tuple[str, object]] = [("lora_modules", config.lora_modules)]
    for name, setting in sorted(SETTINGS.items()):
        if setting.metadata["group"] != "model" or name == "model" or name in _CHANGEABLE_SETTINGS:
            continue
        value = getattr(config, name)
        if value != setting.default:
            settings.append((name, value))
    return settings


def _sample(path: Path) -> bytes:
    """Returns evenly spaced parts of a file. They tell a newer checkpoint that was saved in the same folder."""
    size = path.stat().st_size
    stride = max(size // _SAMPLES_PER_FILE, _SAMPLE_BYTES)
    with path.open("rb") as file:
        return b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, offset) for offset in range(0, size, stride))
