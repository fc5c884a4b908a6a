"""Turns a Hugging Face id or a folder into a folder, downloading only the files that will be read."""

import glob
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxserve.errors import StartupError

CONFIG_FILES = ("config.json", "generation_config.json", "quantize_config.json", "quant_config.json")
MODEL_FILES = (*CONFIG_FILES, "model.safetensors.index.json")
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *TEMPLATE_FILES.values(),
)


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    commit: str | None  # None for a local folder.
    cache: str | None = None

    def absent(self, files: Iterable[str]) -> list[str]:
        """Those that are still to be downloaded."""
        return [name for name in files if self.commit and not (self.folder / name).exists()]

    def fetch(self, files: Iterable[str]) -> None:
        """Brings more files of the same commit into `folder`. Those that the repository lacks stay absent."""
        if absent := self.absent(files):
            _download(self.name, self.commit, self.cache, absent, progress=True)


def locate(name: str, revision: str | None, cache: str | None, files: Iterable[str]) -> Source:
    path = Path(name).expanduser()
    if path.is_dir():
        if revision:
            raise StartupError(f"--revision is for a Hugging Face id, but {name} is a folder", "leave it out")
        return Source(name, path.absolute(), None)
    if path.exists():
        raise StartupError(f"{name} is a file", "the folder that holds config.json and the .safetensors files")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise StartupError(f"there is no folder {name}", "check the path, or give a Hugging Face id: owner/name")
    folder = _download(name, revision, cache, files, progress=False)
    return Source(name, folder, folder.name, cache)


def _download(name: str, revision: str | None, cache: str | None, files: Iterable[str], *, progress: bool) -> Path:
    from huggingface_hub import errors, snapshot_download  # Takes a quarter of a second, which a folder is spared.
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    patterns, bar = [glob.escape(file) for file in files], None if progress else Silent
    try:
        return Path(
            snapshot_download(name, revision=revision, cache_dir=cache, allow_patterns=patterns, tqdm_class=bar)
        )
    except errors.GatedRepoError:
        fix = f"ask for access at https://huggingface.co/{name}, then set HF_TOKEN"
        raise StartupError(f"{name} is gated, and this machine has no access to it", fix) from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{name} has no revision {revision}", "check --revision") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        fix = "check the spelling; for a private model, set HF_TOKEN"
        raise StartupError(f"{name} is neither a folder nor a model on Hugging Face", fix) from None
    except Exception as error:  # The hub's HTTP library, and so its errors, differ from version to version.
        cause = str(error.__cause__ or error).strip().partition("\n")[0].removesuffix(": None.")
        fix = "check the spelling, the network and the free disk space; for a private model, set HF_TOKEN"
        raise StartupError(f"{name} is not a folder, and could not be downloaded ({cause})", fix) from None
