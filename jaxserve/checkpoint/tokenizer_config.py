"""Reads the files that accompany a tokenizer: its special tokens, its options and its chat template."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from jaxserve.checkpoint.files import read_json, read_text
from jaxserve.checkpoint.hub import TEMPLATE_FILES

_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")


class AddedToken(msgspec.Struct):
    content: str
    special: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None  # None means true, unless the token is special.


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _ProcessorTemplate(msgspec.Struct):
    chat_template: str | None = None


class _TokenizerConfigFile(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None
    added_tokens_decoder: dict[int, AddedToken] | None = None
    add_bos_token: bool | None = True
    add_eos_token: bool | None = False
    add_prefix_space: bool | None = None
    legacy: bool | None = None


@dataclass(frozen=True)
class TokenizerConfig:
    """The contents of tokenizer_config.json and of the older files that it replaces, merged."""

    named_tokens: dict[str, str]  # By their role, such as eos_token, under which templates know them.
    special_tokens: list[str]  # Those, and the special tokens that have no role.
    added_tokens: dict[int, AddedToken]
    overrides_added_tokens: bool  # Whether `added_tokens` wins where tokenizer.json disagrees.
    templates: dict[str, str]  # By name. The names that count are `default` and `tool_use`.
    add_eos_token: bool  # It applies to a tokenizer.model, and to any tokenizer of an embedding model.
    # The rest matters only to a tokenizer.model, since a tokenizer.json says it itself.
    add_bos_token: bool
    add_prefix_space: bool
    legacy: bool


def read_tokenizer_config(folder: Path) -> TokenizerConfig:
    """As in transformers, special_tokens_map.json and added_tokens.json win unless there is an added_tokens_decoder."""
    config = read_json(folder / "tokenizer_config.json", _TokenizerConfigFile, optional=True)
    in_config = read_json(folder / "tokenizer_config.json", dict[str, Any], optional=True)
    in_map = read_json(folder / "special_tokens_map.json", dict[str, Any], optional=True)
    added_tokens = config.added_tokens_decoder
    if added_tokens is None:
        named_tokens = _named_tokens(in_config) | _named_tokens(in_map)
        special_tokens = [*named_tokens.values(), *_listed_tokens(in_config), *_listed_tokens(in_map)]
        added_ids = read_json(folder / "added_tokens.json", dict[str, int], optional=True)
        added_tokens = {token_id: AddedToken(text, text in special_tokens) for text, token_id in added_ids.items()}
    else:
        named_tokens = _named_tokens(in_map) | _named_tokens(in_config)
        special_tokens = [*named_tokens.values(), *_listed_tokens(in_config)]
    return TokenizerConfig(
        named_tokens,
        special_tokens,
        added_tokens,
        overrides_added_tokens=config.added_tokens_decoder is not None,
        templates=_read_templates(folder, config),
        add_bos_token=bool(config.add_bos_token),
        add_eos_token=bool(config.add_eos_token),
        add_prefix_space=config.add_prefix_space is not False,
        legacy=config.legacy is not False,
    )


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    extra = settings.get("extra_special_tokens")
    if isinstance(extra, dict):
        settings = settings | extra
    texts = {role: _token_text(token) for role, token in settings.items() if role.endswith("_token")}
    return {role: text for role, text in texts.items() if text}


def _listed_tokens(settings: dict[str, Any]) -> list[str]:
    texts: list[str] = []
    for name in _TOKEN_LISTS:
        if isinstance(settings.get(name), list):
            texts += map(_token_text, settings[name])
    return [text for text in texts if text]


def _token_text(token: Any) -> str:
    """A token is stored as its text, or as an object with that text. Anything else, such as add_bos_token, gives ""."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _read_templates(folder: Path, config: _TokenizerConfigFile) -> dict[str, str]:
    templates = {}
    if isinstance(config.chat_template, list):
        templates = {named.name: named.template for named in config.chat_template}
    elif config.chat_template:
        templates = {"default": config.chat_template}
    else:  # Some multimodal checkpoints have a template only for their processor.
        of_processor = read_json(folder / "chat_template.json", _ProcessorTemplate, optional=True).chat_template
        templates = {"default": of_processor} if of_processor else {}
    for name, file in TEMPLATE_FILES.items():
        if (folder / file).exists():
            templates[name] = read_text(folder / file)
    return templates
