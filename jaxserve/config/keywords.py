"""Reads the settings of an embedded model from the keywords of `LLM`."""

import os
from collections.abc import Mapping
from typing import Any

from jaxserve.config.file import read_config_file
from jaxserve.config.given import GivenSettings, parse_settings
from jaxserve.config.settings import SETTINGS
from jaxserve.errors import StartupError


def read_keywords(keywords: Mapping[str, Any], config_file: str | os.PathLike[str] | None) -> GivenSettings:
    """A keyword overrides the config file. The file may be a server's, so only keywords are refused for listening."""
    given = parse_settings(keywords, str)
    for name in sorted(given.values):
        if SETTINGS[name].metadata["group"] == "listening":
            del given.values[name]
            problem = f"an embedded model listens on nothing, so {name} has no use"
            given.add_mistake(StartupError(problem, "leave it out"))
    if config_file:
        given = read_config_file(config_file) | given
    return given
