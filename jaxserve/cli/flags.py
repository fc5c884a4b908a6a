"""Turns the settings of a server into command-line flags, and parsed flags into a `Config`."""

import argparse
from collections.abc import Collection
from typing import Any

from jaxserve.config import parsers, vllm_flags
from jaxserve.config.file import read_config_file
from jaxserve.config.settings import SETTINGS, Config, flag, key_from_environment, parse_settings
from jaxserve.errors import StartupError

_HIDDEN_FLAGS = [*vllm_flags.ALL, "enable_log_requests"]  # They are parsed, but `--help` does not list them.
_COUNT_PARSERS = (parsers.count, parsers.length, parsers.index)
_LIST_PARSERS = (parsers.names, parsers.keys, parsers.header_list, parsers.lora_modules)


def add_flags(parser: argparse.ArgumentParser, shown: Collection[str] | None = None) -> None:
    """Adds a flag for every setting. `--help` lists the groups in `shown`, or all of them."""
    parser.usage = "%(prog)s MODEL [flags]"
    parser.epilog = "vLLM's other flags are ignored with a log line if they would change nothing, or else refused."
    parser.add_argument("positional_model", metavar="MODEL", nargs="?", help="the same as --model")
    parser.add_argument("--config", metavar="FILE", help="YAML file with these flags as keys; flags override it")

    groups: dict[str, Any] = {}
    for name, setting in SETTINGS.items():
        group = setting.metadata["group"]
        if group not in groups:
            groups[group] = parser.add_argument_group(group)
        is_shown = not shown or group in shown
        help_text = _help_text(name) if is_shown else argparse.SUPPRESS
        spellings = _spellings(name, setting.metadata["short"])
        groups[group].add_argument(*spellings, help=help_text, **_argparse_options(name))

    for name in _HIDDEN_FLAGS:
        spellings = _spellings(name, vllm_flags.SHORT_FLAGS.get(name))
        if name in vllm_flags.SWITCHES:
            parser.add_argument(*spellings, action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
        else:
            nargs = "+" if name in vllm_flags.LISTS else None
            parser.add_argument(*spellings, nargs=nargs, help=argparse.SUPPRESS)


def config_from(arguments: argparse.Namespace, *, needs_model: bool = True) -> Config:
    """Builds the settings. A flag overrides the config file, which overrides the environment."""
    raw_values = {}
    for name in (*SETTINGS, *_HIDDEN_FLAGS):
        value = getattr(arguments, name)
        if value is not None:
            raw_values[name] = value
    model = arguments.positional_model
    if model:
        if raw_values.get("model", model) != model:
            raise StartupError(f"two models were given, {model} and {raw_values['model']}", "keep one")
        raw_values["model"] = model

    settings = read_config_file(arguments.config) if arguments.config else {}
    settings |= parse_settings(raw_values, flag)
    if not settings.get("api_key"):
        settings["api_key"] = key_from_environment()
    config = Config(**settings)
    if needs_model:
        config.require_model()
    return config


def _spellings(name: str, short_flag: str | None) -> list[str]:
    return [flag(name), short_flag] if short_flag else [flag(name)]


def _help_text(name: str) -> str:
    setting = SETTINGS[name]
    text = setting.metadata["help"]
    if not setting.default:
        return text
    if setting.default is True:
        return f"{text} (default: on)"
    if isinstance(setting.default, tuple):
        return f"{text} (default: {' '.join(setting.default)})"
    return f"{text} (default: {setting.default})"


def _argparse_options(name: str) -> dict[str, Any]:
    """Returns how many values a flag takes, and how the help shows them. Argparse leaves the values as text."""
    parse = SETTINGS[name].metadata["parse"]
    if parse is parsers.switch:
        return {"action": argparse.BooleanOptionalAction}
    if isinstance(parse, parsers.OneOf):
        return {"metavar": "|".join(parse.choices)}
    if parse in _COUNT_PARSERS:
        return {"metavar": "N"}
    last_word = name.split("_")[-1].upper()
    if parse in _LIST_PARSERS:
        return {"metavar": last_word, "nargs": "+"}
    return {"metavar": last_word}
