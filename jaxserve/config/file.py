"""Reads settings from the YAML file that `--config` names."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from jaxserve.config.settings import parse_settings, setting_name
from jaxserve.errors import StartupError

_SYNTAX_FIX = "one `name: value` on each line, such as `max-model-len: 8192`"


def read_config_file(location: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the file's settings, parsed, as keywords for `Config`."""
    path = Path(os.path.expanduser(location))
    root = _read_yaml(path)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(f"{path} does not hold names with values", _SYNTAX_FIX)

    raw_values: dict[str, Any] = {}
    for key_node, value_node in root.value:
        key = str(_scalar(key_node, path))
        if key in raw_values:
            raise StartupError(f"{key} in {path} is given twice", "keep one")
        raw_values[key] = _raw_value(key, value_node, path)
    try:
        return parse_settings(raw_values, display_name=lambda name: name.replace("_", "-"))
    except StartupError as error:
        raise StartupError(f"in {path}, {error.problem}", error.fix) from None


def _read_yaml(path: Path) -> yaml.Node | None:
    """Returns the file's nodes, whose values are still text: YAML would read the revision 0123 as the number 83."""
    try:
        return yaml.compose(path.read_bytes(), Loader=yaml.SafeLoader)
    except OSError as error:
        raise StartupError(f"--config {path} cannot be read: {error.strerror}", "check the path") from None
    except yaml.YAMLError as error:
        raise StartupError(f"{path} is not valid YAML: {_without_quotations(error)}", _SYNTAX_FIX) from None


def _without_quotations(error: yaml.YAMLError) -> str:
    """Returns PyYAML's message without the lines and words that it quotes, which may hold an API key."""
    quoted_line = r'in "<byte string>", (line \d+, column \d+):.*?\^'
    quoted_word = r" '[^']{2,}'(?=\s+at line)"
    message = re.sub(quoted_line, r"at \1;", str(error), flags=re.DOTALL)
    return re.sub(quoted_word, "", message).rstrip(";")


def _raw_value(key: str, node: yaml.Node, path: Path) -> object:
    """Returns text, None or a list of those. Only two settings may be mappings."""
    if isinstance(node, yaml.MappingNode) and setting_name(key) == "default_chat_template_kwargs":
        try:  # These values keep YAML's types, since to a template the text "false" is true.
            return yaml.constructor.SafeConstructor().construct_document(node)
        except (yaml.YAMLError, ValueError) as error:
            raise StartupError(f"{key} in {path} cannot be read: {error}", "a JSON object, in single quotes") from None
    if isinstance(node, yaml.SequenceNode):
        return [_scalar(item, path) for item in node.value]
    if isinstance(node, yaml.MappingNode) and setting_name(key) == "speculative_config":
        mapping = {_scalar(inner_key, path): _nested_lists(inner, path) for inner_key, inner in node.value}
        if len(mapping) < len(node.value):
            raise StartupError(f"{key} in {path} has a key twice", "keep one")
        return mapping
    return _scalar(node, path)


def _nested_lists(node: yaml.Node, path: Path, depth: int = 2) -> object:
    """Returns text, or lists of it up to this depth."""
    if isinstance(node, yaml.SequenceNode) and depth:
        return [_nested_lists(item, path, depth - 1) for item in node.value]
    return _scalar(node, path)


def _scalar(node: yaml.Node, path: Path) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise StartupError(f"line {node.start_mark.line + 1} of {path} is nested, but settings are not", _SYNTAX_FIX)
    if node.tag.endswith(":null"):
        return None
    return str(node.value)
