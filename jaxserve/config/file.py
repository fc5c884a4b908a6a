"""Reads settings from the YAML file that `--config` names."""

import json
import os
import re
from pathlib import Path
from typing import Any

import yaml

from jaxserve.config.dotted import with_dotted_key
from jaxserve.config.given import GivenSettings, parse_settings
from jaxserve.config.names import setting_name, takes_object
from jaxserve.config.parsers import BadValue
from jaxserve.config.settings import SETTINGS
from jaxserve.errors import StartupError

_SYNTAX_FIX = "one `name: value` on each line, such as `max-model-len: 8192`"


def read_config_file(location: str | os.PathLike[str]) -> GivenSettings:
    """Returns the file's settings, parsed, and its mistakes."""
    path = Path(os.path.expanduser(location))
    try:
        entries = _read_entries(path)
    except StartupError as mistake:
        return GivenSettings(mistakes=[mistake], unknown=set(SETTINGS))

    unreadable = GivenSettings()
    raw_values: dict[str, Any] = {}
    for key, node in entries:
        try:
            _add_entry(raw_values, key, node, path)
        except StartupError as mistake:
            unreadable.add_mistake(mistake, setting_name(key))
    given = parse_settings(raw_values, display_name=lambda name: name.replace("_", "-"))
    given.mistakes = [StartupError(f"in {path}, {mistake.problem}", mistake.fix) for mistake in given.mistakes]
    return unreadable | given


def _read_entries(path: Path) -> list[tuple[str, yaml.Node]]:
    """Dotted keys come last, since they add to the others."""
    root = _read_yaml(path)
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(f"{path} does not hold names with values", _SYNTAX_FIX)
    entries = [(str(_scalar(key_node, path)), value_node) for key_node, value_node in root.value]
    return sorted(entries, key=lambda entry: "." in entry[0])


def _add_entry(raw_values: dict[str, Any], key: str, node: yaml.Node, path: Path) -> None:
    head, dot, inner_key = key.partition(".")
    name = setting_name(head)
    if dot and takes_object(name):
        head = next((other for other in raw_values if setting_name(other) == name), head)
        try:
            raw_values[head] = with_dotted_key(raw_values.get(head), inner_key, _dotted_text(key, node, path))
        except BadValue as error:
            raise StartupError(f"{key} in {path} cannot be set", str(error)) from None
    elif key in raw_values:
        raise StartupError(f"{key} in {path} is given twice", "keep one")
    else:
        raw_values[key] = _raw_value(key, node, path)


def _dotted_text(key: str, node: yaml.Node, path: Path) -> str:
    """Returns the value as it would be typed after a dotted flag. YAML's words for true, false and null count."""
    if isinstance(node, yaml.ScalarNode) and not node.tag.endswith((":bool", ":null")):
        return str(node.value)
    return json.dumps(_typed_value(key, node, path), default=str)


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
    """Returns text, None or a list of those. Only a setting that takes a JSON object may be a mapping."""
    name = setting_name(key)
    if isinstance(node, yaml.MappingNode) and name == "speculative_config":
        mapping = {_scalar(inner_key, path): _nested_lists(inner, path) for inner_key, inner in node.value}
        if len(mapping) < len(node.value):
            raise StartupError(f"{key} in {path} has a key twice", "keep one")
        return mapping
    if isinstance(node, yaml.MappingNode) and takes_object(name):
        return _typed_value(key, node, path)
    if isinstance(node, yaml.SequenceNode):
        return [_scalar(item, path) for item in node.value]
    return _scalar(node, path)


def _typed_value(key: str, node: yaml.Node, path: Path) -> object:
    """The value keeps YAML's types, since to a chat template the text "false" is true."""
    try:
        return yaml.constructor.SafeConstructor().construct_document(node)
    except (yaml.YAMLError, ValueError) as error:
        raise StartupError(f"{key} in {path} cannot be read: {error}", "a JSON object, in single quotes") from None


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
