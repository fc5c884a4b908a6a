"""Finds the draft that `--speculative-config` names, and checks it against the model that it drafts for."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from jaxserve.checkpoint import hub
from jaxserve.checkpoint.configs import read_config_json, read_model_config, with_formats
from jaxserve.checkpoint.eagle3_head import open_head_tensors
from jaxserve.checkpoint.open import open_checked_tensors
from jaxserve.checkpoint.orbax.reader import is_converted, read_manifest
from jaxserve.checkpoint.safetensors_reader import weight_files
from jaxserve.checkpoint.tensors import CheckpointReader
from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.models.draft_kinds import EAGLE3, head_kind
from jaxserve.models.eagle3_config import build_head_spec
from jaxserve.models.model_config import ModelConfig


class DraftCheckpoint(NamedTuple):
    folder: Path
    tensors: CheckpointReader | None  # None with dummy weights, or if the weights have not been downloaded.


def open_draft(config: Config, target_folder: Path, target: ModelConfig) -> tuple[ModelConfig, DraftCheckpoint | None]:
    """Returns the target with its checked `draft`, and that draft's checkpoint, if `config` names one.

    It does not compare the tokenizers, which only the front end loads.
    """
    source = locate_draft(config, hub.MODEL_FILES)
    if source is None:
        return target, None
    draft = read_draft_config(config, source.folder, target)
    if config.load_format == "dummy":
        return replace(target, draft=draft), DraftCheckpoint(source.folder, None)
    folder = source.download_weights() if source.download_weights else source.folder
    return open_draft_weights(config, folder, target_folder, target)


def locate_draft(config: Config, files: tuple[str, ...]) -> hub.CheckpointFolder | None:
    """Downloads those of `files` that the draft has. Returns None if `config` names no draft."""
    speculation = config.speculative_config
    if not speculation or not speculation.model:
        return None
    needed_weights = weight_files if config.load_format != "dummy" else lambda _: []
    return hub.locate(speculation.model, speculation.revision, config.download_dir, files, needed_weights)


def read_draft_config(config: Config, folder: Path, target: ModelConfig) -> ModelConfig:
    """Returns the draft as its small files describe it, or raises StartupError if it cannot draft for `target`."""
    assert config.speculative_config
    if is_converted(folder):
        read_manifest(folder)
    config_json = read_config_json(folder, config.max_model_len)
    kind = head_kind(config_json)
    _check_method(config.speculative_config.method, kind, folder)

    draft_settings = dataclasses.replace(
        config, quantization=None, enable_lora=False, lora_modules=(), lora_folder=None
    )
    if kind == EAGLE3:
        return with_formats(build_head_spec(config_json, target.spec), folder, draft_settings)
    draft = read_model_config(folder, draft_settings)
    # Beyond its own context, a draft only guesses worse.
    return replace(draft, spec=replace(draft.spec, max_model_len=target.spec.max_model_len))


def open_draft_weights(
    config: Config, folder: Path, target_folder: Path, target: ModelConfig
) -> tuple[ModelConfig, DraftCheckpoint]:
    """Checks the draft's tensors, and returns the target with its draft as they show it to be."""
    draft = read_draft_config(config, folder, target)
    if draft.spec.eagle:
        tensors, draft = open_head_tensors(folder, draft, target_folder, target)
    else:
        tensors, draft = open_checked_tensors(folder, draft)
    return replace(target, draft=draft), DraftCheckpoint(folder, tensors)


def _check_method(method: str, kind: str | None, folder: Path) -> None:
    """`kind` is that of the head in the folder, or None for a whole model."""
    if kind not in (None, EAGLE3):
        problem = f"{folder} has a draft head of the kind {kind}, which is not supported"
        raise StartupError(problem, "an EAGLE-3 head for this model, or a small model with the same tokenizer")
    if method == "draft_model" and kind == EAGLE3:
        raise StartupError(f"the method is draft_model, but {folder} is an EAGLE-3 head", '"method": "eagle3"')
    if method == "eagle3" and kind is None:
        problem = f"the method is eagle3, but {folder} is not an EAGLE-3 head: its config.json has no draft_vocab_size"
        raise StartupError(problem, '"method": "draft_model" for a whole model; EAGLE-1 and EAGLE-2 are not supported')
