"""Turns a Hugging Face id or a folder into a folder, downloading only the files that will be read.

An id means the newest commit of its revision. If that cannot be had, it means the last commit that is cached in full.
"""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxserve.cache_home import private_temporary_folder, user_cache
from jaxserve.errors import StartupError

log = logging.getLogger("jaxserve")

_POOLING_FILES = (
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
CONFIG_FILES = ("config.json", "generation_config.json", "quantize_config.json", "quant_config.json", *_POOLING_FILES)
MODEL_FILES = (*CONFIG_FILES, "model.safetensors.index.json")
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    *TEMPLATE_FILES.values(),
)

# How long the Hub may send nothing before a download fails, with and without a cached commit to fall back to.
SILENCE_WITH_FALLBACK_SECONDS = 20
SILENCE_WITHOUT_FALLBACK_SECONDS = 50

WeightFiles = Callable[[Path], list[str]]  # Names the files of weights, given a folder with the small files.


@dataclass(frozen=True)
class CheckpointFolder:
    """A folder that has a checkpoint's small files, and perhaps not yet its weights."""

    folder: Path
    # Set while weights are missing. It returns the folder that has them, which differs if a cached commit is used.
    download_weights: Callable[[], Path] | None = None


def locate(
    name: str,
    revision: str | None,
    cache: str | None,
    files: Sequence[str],
    weight_files: WeightFiles = lambda _: [],
    revision_flag: str = "--revision",
) -> CheckpointFolder:
    """Downloads those of `files` that the repository has, and leaves the weights until the caller asks for them.

    `revision_flag` is how errors name the setting that gave the revision.
    """
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        if revision:
            raise StartupError(f"{revision_flag} is for a Hugging Face id, but {name} is a folder", "leave it out")
        return CheckpointFolder(path.absolute())
    if path.suffix == ".gguf" and path.exists():
        raise StartupError(f"{name} is in the GGUF format, which is not supported", "the same model in safetensors")
    if path.exists():
        raise StartupError(f"{name} is a file", "the folder that holds config.json and the .safetensors files")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise StartupError(f"there is no folder {name}", "check the path, or give a Hugging Face id: owner/name")
    return _HubDownload(name, revision or "main", cache, files, weight_files, revision_flag).start()


class _HubDownload:
    """Downloads the newest commit of a repository, or else falls back to a cached one."""

    def __init__(
        self,
        name: str,
        revision: str,
        cache: str | None,
        files: Sequence[str],
        weight_files: WeightFiles,
        revision_flag: str,
    ) -> None:
        cache = _choose_cache(cache)
        # This import is late because huggingface_hub reads HF_HOME as it is imported, and takes a quarter of a second.
        from jaxserve.checkpoint.hub_repository import HubRepository

        self._repository = HubRepository(name, revision, cache, revision_flag)
        self._files = files
        self._weight_files = weight_files
        complete_commits = filter(self._is_complete, self._repository.known_commits())
        self._fallback = next(complete_commits, None)

    def start(self) -> CheckpointFolder:
        silence = SILENCE_WITH_FALLBACK_SECONDS if self._fallback else SILENCE_WITHOUT_FALLBACK_SECONDS
        try:
            commit = self._repository.download_newest(self._files, silence=silence, retry=not self._fallback)
        except StartupError as failure:
            return self._without_hub(failure)
        folder = self._repository.folder(commit)
        if self._repository.has_all(commit, self._weight_files(folder)):
            self._repository.remember(commit)
            return CheckpointFolder(folder)
        return CheckpointFolder(folder, lambda: self._download_weights(commit))

    def _download_weights(self, commit: str) -> Path:
        """With no fallback, only huggingface_hub's own timeouts apply: it may be waiting for another downloader."""
        folder = self._repository.folder(commit)
        silence = SILENCE_WITH_FALLBACK_SECONDS if self._fallback else None
        try:
            self._repository.download_weights(commit, self._weight_files(folder), silence=silence)
        except StartupError as failure:
            return self._fall_back(failure)
        self._repository.remember(commit)
        return folder

    def _without_hub(self, failure: StartupError) -> CheckpointFolder:
        """If only the small files are cached, they are still of use to a caller that never asks for the weights."""
        if not self._fallback:
            for commit in self._repository.known_commits():
                if self._repository.has_all(commit, self._files):
                    return CheckpointFolder(self._repository.folder(commit), lambda: self._fall_back(failure))
        return CheckpointFolder(self._fall_back(failure))

    def _fall_back(self, failure: StartupError) -> Path:
        if not self._fallback:
            raise failure
        level = logging.INFO if self._repository.offline else logging.WARNING
        log.log(level, "%s; using the cached commit %s", failure.problem, self._fallback)
        return self._repository.folder(self._fallback)

    def _is_complete(self, commit: str) -> bool:
        if self._repository.has_all(commit, self._files):
            with contextlib.suppress(StartupError):  # The index of its weights is damaged.
                return self._repository.has_all(commit, self._weight_files(self._repository.folder(commit)))
        return False


def _choose_cache(download_dir: str | None) -> str | None:
    """Returns the cache folder, or None to leave the choice to huggingface_hub.

    A user without a home gets a temporary folder, because huggingface_hub would make one named "~".
    """
    if "HF_HOME" in os.environ or user_cache():
        return download_dir
    try:
        home = private_temporary_folder() / "huggingface"
    except OSError as error:
        raise StartupError(f"there is no home or temporary folder for downloads ({error})", "set HF_HOME") from None
    os.environ["HF_HOME"] = str(home)
    cache = download_dir or os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    if cache:
        return cache
    log.warning("this user has no home folder, so downloads go to %s; HF_HOME names another place", home)
    return str(home / "hub")
