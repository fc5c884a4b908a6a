"""The settings of a server as command-line flags."""

import argparse
from collections.abc import Collection
from typing import Any

from jaxserve.config import parsers, vllm_flags
from jaxserve.config.file import read_config_file
from jaxserve.config.settings import SETTINGS, Config, flag, key_from_environment, parse_settings
from jaxserve.errors import StartupError

_HIDDEN = [*vllm_flags.ALL, "enable_log_requests"]


def add_flags(parser: argparse.ArgumentParser, shown: Collection[str] | None = None) -> None:
    """The help lists the groups in `shown`, or all."""
    parser.usage = "%(prog)s MODEL [flags]"
    parser.add_argument("given_model", metavar="MODEL", nargs="?", help="the same as --model")
    parser.add_argument("--config", metavar="FILE", help="YAML file with these flags as keys; a flag beats the file")
    groups: dict[str, Any] = {}
    for name, setting in SETTINGS.items():
        group, parse, about, short = (setting.metadata[key] for key in ("group", "parse", "about", "short"))
        options: dict[str, Any] = {
            "metavar": name.rpartition("_")[2].upper()
            if parse not in (parsers.count, parsers.length, parsers.index)
            else "N"
        }
        if parse is parsers.switch:
            options = {"action": argparse.BooleanOptionalAction}
        elif parse in (parsers.names, parsers.keys, parsers.header_list, parsers.adapters):
            options["nargs"] = "+"
        elif isinstance(parse, parsers.Choice):
            options["metavar"] = "|".join(parse.choices)
        if setting.default:
            default = " ".join(setting.default) if isinstance(setting.default, tuple) else setting.default
            about += f" (default: {'on' if default is True else default})"
        if shown and group not in shown:
            about = argparse.SUPPRESS
        if group not in groups:
            groups[group] = parser.add_argument_group(group)
        groups[group].add_argument(flag(name), *filter(None, [short]), help=about, **options)
    parser.epilog = "vLLM's other flags are ignored with a line if they would change nothing, or else refused."
    for name in _HIDDEN:
        spellings = [flag(name), *vllm_flags.SHORT.get(name, [])]
        if name in vllm_flags.SWITCHES:
            parser.add_argument(*spellings, action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
        else:
            parser.add_argument(*spellings, nargs="+" if name in vllm_flags.LISTS else None, help=argparse.SUPPRESS)


def config_from(arguments: argparse.Namespace, *, needs_model: bool = True) -> Config:
    given = {name: getattr(arguments, name) for name in (*SETTINGS, *_HIDDEN) if getattr(arguments, name) is not None}
    if arguments.given_model:
        if given.get("model") not in (None, arguments.given_model):
            raise StartupError(f"two models were given, {arguments.given_model} and {given['model']}", "keep one")
        given["model"] = arguments.given_model
    settings = (read_config_file(arguments.config) if arguments.config else {}) | parse_settings(given, flag)
    settings["api_key"] = settings.get("api_key") or key_from_environment()
    config = Config(**settings)
    if needs_model:
        config.require_model()
    return config
