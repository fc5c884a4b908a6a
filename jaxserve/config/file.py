"""Reads a YAML file of settings."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from jaxserve.config.settings import parse_settings
from jaxserve.errors import StartupError

_FIX = "one `name: value` on each line, such as `max-model-len: 8192`"


def read_config_file(location: str | os.PathLike[str]) -> dict[str, Any]:
    path = Path(os.path.expanduser(location))
    try:
        # Values stay text, for the settings' own parsers: YAML would read the revision 0123 as the number 83.
        root = yaml.compose(path.read_bytes(), Loader=yaml.SafeLoader)
    except OSError as error:
        raise StartupError(f"--config {path} cannot be read: {error.strerror}", "check the path") from None
    except yaml.YAMLError as error:
        cause = re.sub(r'in "<byte string>", (line \d+, column \d+):.*?\^', r"at \1;", str(error), flags=re.S)
        cause = re.sub(r" '[^']{2,}'(?=\s+at line)", "", cause)  # It may be a key.
        raise StartupError(f"{path} is not valid YAML: {cause.rstrip(';')}", _FIX) from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(f"{path} does not hold names with values", _FIX)
    given: dict[str, Any] = {}
    for key, value in root.value:
        if (name := str(_plain(key, path))) in given:
            raise StartupError(f"{name} in {path} is given twice", "keep one")
        if value.id == "sequence":
            given[name] = [_plain(item, path) for item in value.value]
        elif value.id == "mapping" and name.lstrip("-").replace("-", "_") == "speculative_config":
            given[name] = {_plain(inner, path): _plain(item, path) for inner, item in value.value}
            if len(given[name]) < len(value.value):
                raise StartupError(f"{name} in {path} has a key twice", "keep one")
        else:
            given[name] = _plain(value, path)
    try:
        return parse_settings(given, lambda name: name.replace("_", "-"))
    except StartupError as error:
        raise StartupError(f"in {path}, {error.problem}", error.fix) from None


def _plain(node: yaml.Node, path: Path) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise StartupError(f"line {node.start_mark.line + 1} of {path} is nested, but settings are not", _FIX)
    return None if node.tag.endswith(":null") else str(node.value)
