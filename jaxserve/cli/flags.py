"""The settings of a server as command-line flags."""

import argparse
from typing import Any

from jaxserve import values
from jaxserve.config import SETTINGS, Config, flag, parse_settings
from jaxserve.config_file import read_config_file
from jaxserve.errors import StartupError


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [flags]"
    parser.add_argument("given_model", metavar="MODEL", nargs="?", help="the same as --model")
    parser.add_argument("--config", metavar="FILE", help="YAML file with these flags as keys; a flag beats the file")
    groups: dict[str, Any] = {}
    for name, setting in SETTINGS.items():
        group, parse, about, short = (setting.metadata[key] for key in ("group", "parse", "about", "short"))
        options: dict[str, Any] = {"metavar": name.rpartition("_")[2].upper() if parse is not values.count else "N"}
        if parse is values.switch:
            options = {"action": argparse.BooleanOptionalAction}
        elif parse is values.names:
            options["nargs"] = "+"
        elif isinstance(parse, values.Choice):
            options["metavar"] = "|".join(parse.choices)
        if setting.default:
            about += f" (default: {'on' if setting.default is True else setting.default})"
        if group not in groups:
            groups[group] = parser.add_argument_group(group)
        groups[group].add_argument(flag(name), *filter(None, [short]), help=about, **options)


def config_from(arguments: argparse.Namespace) -> Config:
    given = {name: getattr(arguments, name) for name in SETTINGS}
    if arguments.given_model:
        if given["model"] not in (None, arguments.given_model):
            raise StartupError(f"two models were given, {arguments.given_model} and {given['model']}", "keep one")
        given["model"] = arguments.given_model
    return Config(**(read_config_file(arguments.config) if arguments.config else {}) | parse_settings(given, flag))
