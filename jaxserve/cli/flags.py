"""Turns the settings of a server into command-line flags, and parsed flags into a `Config`."""

import argparse
import os
from collections.abc import Collection, Sequence
from typing import Any

from jaxserve.cli.command_line import CommandLine
from jaxserve.config import parsers
from jaxserve.config.file import read_config_file
from jaxserve.config.given import GivenSettings, key_from_environment, parse_settings
from jaxserve.config.settings import JSON_SETTINGS, SETTINGS, Config, flag
from jaxserve.errors import StartupError

_HOST_VARIABLE = "JAXSERVE_DEFAULT_HOST"  # The image's `vllm` command sets it.
_COUNT_PARSERS = (parsers.count, parsers.length, parsers.index)


def add_flags(parser: argparse.ArgumentParser, shown: Collection[str] | None = None) -> None:
    """Adds a flag for every setting. `--help` lists the groups in `shown`, or all of them."""
    parser.set_defaults(parse_words=parse_command_line)
    parser.usage = "%(prog)s MODEL [flags]"
    parser.epilog = (
        "A key of a JSON flag can be given after a dot, as in --speculative-config.method ngram. "
        "vLLM's other flags are ignored with a log line if they would change nothing, or else refused."
    )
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


def parse_command_line(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Parses the arguments of a command that has `add_flags`. Mistakes in the settings wait for `config_from`."""
    command_line = CommandLine(words, parser)
    arguments = parser.parse_args(command_line.other_words)
    vars(arguments).update(command_line.raw_values, command_line=command_line)
    return arguments


def config_from(arguments: argparse.Namespace, *, needs_model: bool = True, **defaults: Any) -> Config:
    """Builds the settings. A flag overrides the config file, which overrides the environment and `defaults`."""
    command_line: CommandLine = arguments.command_line
    raw_values = dict(command_line.raw_values)
    given = GivenSettings(defaults)
    if arguments.config:
        given |= read_config_file(arguments.config)
    given |= command_line.given
    model = arguments.positional_model
    if model and raw_values.setdefault("model", model) != model:
        given.add_mistake(StartupError(f"two models were given, {model} and {raw_values['model']}", "keep one"))
    given |= parse_settings(raw_values, flag)

    if os.environ.get(_HOST_VARIABLE):
        given.values.setdefault("host", os.environ[_HOST_VARIABLE])
    if not given.values.get("api_key"):
        try:
            given.values["api_key"] = key_from_environment()
        except StartupError as mistake:
            given.add_mistake(mistake)
    return given.to_config(needs_model=needs_model)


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
    """Returns how the help shows the values of a flag."""
    parse = SETTINGS[name].metadata["parse"]
    if parse is parsers.switch:
        return {"action": argparse.BooleanOptionalAction}
    if isinstance(parse, parsers.OneOf):
        return {"metavar": "|".join(parse.choices)}
    if name in JSON_SETTINGS:
        return {"metavar": "JSON"}
    if parse in _COUNT_PARSERS:
        return {"metavar": "N"}
    last_word = name.split("_")[-1].upper()
    if parse in parsers.LIST_PARSERS:
        return {"metavar": last_word, "nargs": "+"}
    return {"metavar": last_word}
