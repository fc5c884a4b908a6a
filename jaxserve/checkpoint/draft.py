"""Finds the draft that `--speculative-config` names, and checks it against the model that it drafts for."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from jaxserve.checkpoint import hub
from jaxserve.checkpoint.configs import read_config_json, read_model_config, with_formats
from jaxserve.checkpoint.eagle3_head import open_checked_head, share_with_target
from jaxserve.checkpoint.open import check_tensors, has_safetensors, open_for_planning, open_tensors
from jaxserve.checkpoint.orbax.reader import is_converted, read_manifest
from jaxserve.checkpoint.overrides import rope_overrides
from jaxserve.checkpoint.safetensors_reader import weight_files
from jaxserve.checkpoint.tensors import CheckpointReader
from jaxserve.checkpoint.torch_reader import TORCH_FILE
from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.models.draft_kinds import EAGLE3, EARLIER_EAGLE, head_kind
from jaxserve.models.eagle3_config import build_head_spec
from jaxserve.models.model_config import ModelConfig

_SUPPORTED_DRAFTS = "an EAGLE-3 head for this model, or a small model with the same tokenizer"
_REVISION_KEY = '"revision" in --speculative-config'


class DraftCheckpoint(NamedTuple):
    folder: Path
    tensors: CheckpointReader | None  # None with dummy weights.


def open_draft(config: Config, target_folder: Path, target: ModelConfig) -> tuple[ModelConfig, DraftCheckpoint | None]:
    """Returns the target with its checked `draft`, and that draft's checkpoint, if `config` names one.

    This takes all the steps below at once, for a target whose weights are here. It does not compare the tokenizers.
    """
    source = locate_draft(config, hub.MODEL_FILES)
    if source is None:
        return target, None
    draft = read_draft_config(config, source.folder, target)
    if config.load_format == "dummy":
        return replace(target, draft=draft), DraftCheckpoint(source.folder, None)
    folder = source.download_weights() if source.download_weights else source.folder
    tensors, draft = open_draft_tensors(folder, read_draft_config(config, folder, target))
    return with_draft(target, open_tensors(target_folder), draft, tensors), DraftCheckpoint(folder, tensors)


def open_draft_for_planning(config: Config, target_folder: Path, target: ModelConfig) -> ModelConfig:
    """Returns the target with its draft, if it has one. It downloads no weights, but looks at those that are here."""
    if not config.draft_name:
        return target
    folder = _locate(config, hub.CONFIG_FILES, lambda _: []).folder
    draft = read_draft_config(config, folder, target)
    with contextlib.suppress(StartupError):
        if draft.spec.eagle:
            tensors, head = open_checked_head(folder, draft)
            return with_draft(target, open_tensors(target_folder), head, tensors)
        draft = open_for_planning(folder, draft)
    return replace(target, draft=draft)


def locate_draft(config: Config, files: Sequence[str]) -> hub.CheckpointFolder | None:
    """Downloads those of `files` that the draft has, and leaves its weights. Returns None if there is no draft."""
    if not config.draft_name:
        return None
    if config.load_format == "dummy":
        return _locate(config, files, lambda _: [])
    source = _locate(config, files, weight_files)
    if source.download_weights or has_safetensors(source.folder):
        return source
    # Many repositories have both forms, so the pickle is fetched only where there is nothing else.
    if head_kind(read_config_json(source.folder)) == EAGLE3:
        return _locate(config, files, lambda _: [TORCH_FILE])
    return source


def read_draft_config(config: Config, folder: Path, target: ModelConfig) -> ModelConfig:
    """Returns the draft as its small files describe it, or raises StartupError if it cannot draft for `target`."""
    assert config.speculative_config
    method = config.speculative_config.method
    if is_converted(folder):
        read_manifest(folder)
    overrides = rope_overrides(read_config_json(folder).values, json.loads(config.hf_overrides or "{}"))
    config = dataclasses.replace(config, hf_overrides=json.dumps(overrides) if overrides else None)
    config_json = read_config_json(folder, config)
    kind = head_kind(config_json)
    _check_method(method, kind, folder)

    without_lora = dataclasses.replace(config, enable_lora=False, lora_modules=(), lora_folder=None)
    draft_settings = dataclasses.replace(without_lora, quantization=None)
    if kind == EAGLE3:
        return with_formats(build_head_spec(config_json, target.spec), folder, draft_settings)
    draft = read_model_config(folder, draft_settings)
    # Beyond its own context a draft only guesses worse, so that is no limit for the server.
    return replace(draft, spec=replace(draft.spec, max_model_len=target.spec.max_model_len))


def open_draft_tensors(folder: Path, draft: ModelConfig) -> tuple[CheckpointReader, ModelConfig]:
    """Checks the tensors against the draft, and returns the draft as they show it to be."""
    if draft.spec.eagle:
        return open_checked_head(folder, draft)
    # The config.json of an EAGLE-1 or EAGLE-2 head is that of a model with one layer.
    if len(draft.spec.layers) == 1 and not has_safetensors(folder) and not is_converted(folder):
        problem = f"{folder} has one layer and no safetensors, as a head of the kind {EARLIER_EAGLE} does"
        raise StartupError(f"{problem}, which is not supported", _SUPPORTED_DRAFTS)
    checkpoint = open_tensors(folder)
    if checkpoint.headers.keys() & {"fc.weight", "model.fc.weight"}:
        raise _unsupported_head(folder, EARLIER_EAGLE)
    return checkpoint, check_tensors(checkpoint, draft)


def with_draft(
    target: ModelConfig, target_tensors: CheckpointReader, draft: ModelConfig, draft_tensors: CheckpointReader
) -> ModelConfig:
    """Joins a model and its draft, once the tensors of both have been checked."""
    if draft.spec.eagle:
        draft = share_with_target(draft, draft_tensors, target, target_tensors)
    return replace(target, draft=draft)


def with_resolved_method(config: Config, model: ModelConfig) -> Config:
    """Returns the settings that an engine gets, which name the method even if the user left it out."""
    if not config.speculative_config or not model.draft:
        return config
    method = "eagle3" if model.draft.spec.eagle else "draft_model"
    speculation = dataclasses.replace(config.speculative_config, method=method)
    return dataclasses.replace(config, speculative_config=speculation)


def _locate(config: Config, files: Sequence[str], needed_weights: hub.WeightFiles) -> hub.CheckpointFolder:
    assert config.speculative_config and config.draft_name
    revision = config.speculative_config.revision
    return hub.locate(config.draft_name, revision, config.download_dir, files, needed_weights, _REVISION_KEY)


def _check_method(method: str, kind: str | None, folder: Path) -> None:
    """`kind` is that of the head in the folder, or None for a whole model."""
    if kind and kind != EAGLE3:
        raise _unsupported_head(folder, kind)
    if method == "draft_model" and kind == EAGLE3:
        raise StartupError(f"the method is draft_model, but {folder} is an EAGLE-3 head", '"method": "eagle3"')
    if method == "eagle3" and kind is None:
        problem = f"the method is eagle3, but {folder} is not an EAGLE-3 head: its config.json has no draft_vocab_size"
        raise StartupError(problem, '"method": "draft_model" for a whole model; EAGLE-1 and EAGLE-2 are not supported')


def _unsupported_head(folder: Path, kind: str) -> StartupError:
    return StartupError(f"{folder} has a draft head of the kind {kind}, which is not supported", _SUPPORTED_DRAFTS)
