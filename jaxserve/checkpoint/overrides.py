"""Applies --hf-overrides to the content of a config.json."""

import difflib
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxserve.checkpoint.files import read_json

log = logging.getLogger("jaxserve")

Json = Mapping[str, Any]

_ROPE_OBJECTS = ("rope_parameters", "rope_scaling")  # To transformers 5, these are two names for one thing.
_ROPE_NUMBERS = ("rope_theta", "partial_rotary_factor")  # These may stand within either object, or beside it.
_ROPE_KEYS = (*_ROPE_OBJECTS, *_ROPE_NUMBERS, "original_max_position_embeddings")


def read_with_overrides(path: Path, hf_overrides: str | None) -> dict[str, Any]:
    return with_overrides(read_json(path, dict[str, Any]), json.loads(hf_overrides or "{}"))


def with_overrides(values: Json, overrides: Json) -> dict[str, Any]:
    """As in vLLM, a value replaces the file's, except in a nested config such as `text_config`, where objects merge."""
    result = _without_outdated_rope(values, overrides, replaced=_ROPE_OBJECTS)
    for key, value in overrides.items():
        nested = result.get(key)
        if key == "text_config" and isinstance(nested, dict) and isinstance(value, dict):
            other_names = tuple(name for name in _ROPE_OBJECTS if not value.get(name))
            result[key] = _merged(_without_outdated_rope(nested, value, replaced=other_names), value)
        else:
            result[key] = value
    return result


def rope_overrides(values: Json, overrides: Json) -> dict[str, Any]:
    """Returns the overrides that a draft with this config shares with its target, which are those of RoPE."""
    shared = {key: value for key, value in overrides.items() if key in _ROPE_KEYS}
    if isinstance(values.get("text_config"), dict) and isinstance(overrides.get("text_config"), dict):
        shared["text_config"] = rope_overrides(values["text_config"], overrides["text_config"])
    return shared


def warn_of_stray_keys(values: Json, overrides: Json) -> None:
    """A key that nothing reads would change nothing, and say nothing."""
    text_values = values.get("text_config")
    for key in overrides:
        if key in values:
            continue
        if isinstance(text_values, dict) and (key in text_values or key in _ROPE_KEYS):
            log.warning("--hf-overrides sets %s, but this model has it in text_config; try: text_config.%s", key, key)
            continue
        similar = difflib.get_close_matches(key, [*values, *_ROPE_KEYS], n=1, cutoff=0.9)
        if similar and similar[0] != key:
            log.warning("--hf-overrides sets %s, which config.json lacks; try: %s", key, similar[0])
    if isinstance(text_values, dict) and isinstance(overrides.get("text_config"), dict):
        warn_of_stray_keys(text_values, overrides["text_config"])


def warn_of_unused_factor(values: Json) -> None:
    """Takes the overridden values. Giving a factor alone drops the file's kind of scaling, and so turns scaling off."""
    for name in _ROPE_OBJECTS:
        rope = values.get(name)
        if not isinstance(rope, dict) or "factor" not in rope:
            continue
        if (rope.get("rope_type") or rope.get("type") or "default") == "default":
            log.warning("%s has a factor but no kind of scaling, so RoPE is not scaled; try: %s.rope_type", name, name)


def _merged(values: Json, overrides: Json) -> dict[str, Any]:
    result = dict(values)
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(result.get(key), dict):
            result[key] = _merged(result[key], value)
        else:
            result[key] = value
    return result


def _without_outdated_rope(values: Json, overrides: Json, replaced: tuple[str, ...]) -> dict[str, Any]:
    """Removes what the file says of RoPE in another spelling than the overrides, since that could win over them.

    If they have an object for RoPE, the file's objects named in `replaced` go, but their theta stays.
    """
    result = dict(values)
    has_new_object = any(name in overrides for name in _ROPE_OBJECTS)
    for name in _ROPE_OBJECTS:
        rope = result.get(name)
        if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
            continue  # There is none, or there is one for each type of layer.
        if has_new_object and name in replaced:
            del result[name]
            result |= {key: rope[key] for key in _ROPE_NUMBERS if key in rope}
        else:
            result[name] = rope | {key: overrides[key] for key in _ROPE_NUMBERS if key in overrides and key in rope}
    return result
