"""Parses the value of a setting, whether it comes as text or as a Python object.

Each parser returns the value, or raises `BadValue`.
"""

import json
import math
import numbers
import os
import re
from decimal import Decimal
from typing import Any

# As in vLLM, 1k is 1000 and 1K is 1024.
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_BYTE_UNITS = {
    "b": 1,
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "ki": 2**10,
    "kib": 2**10,
    "mi": 2**20,
    "mib": 2**20,
    "gi": 2**30,
    "gib": 2**30,
}
_SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}

_NUMBER_WITH_UNIT = re.compile(r"([-+]?\d[\d_]{0,30}(?:\.\d+)?) ?([a-zA-Z]*)")
_HOST_NAME_OR_IPV4 = re.compile(r"[\w.-]+", re.ASCII)
_IPV6 = re.compile(r"[\da-fA-F.]*(:[\da-fA-F.]*){2,}", re.ASCII)


class BadValue(Exception):
    """A value cannot be parsed. The text says what it should have looked like, and is shown as the fix."""


def text(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise BadValue("one piece of text")
    return str(value)


def path(value: object) -> str:
    location = text(value)
    if os.path.expanduser(location).startswith("~"):
        raise BadValue("a path without ~, since that names no home folder here")
    return location


def names(value: object) -> tuple[str, ...]:
    """Parses one piece of text, or a list of them."""
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(text(item) for item in items)


def keys(value: object) -> tuple[str, ...]:
    """Parses API keys. They are stripped, because a secret that was made from a file often ends in a newline."""
    api_keys = tuple(key.strip() for key in names(value))
    if not api_keys or not all(re.fullmatch(r"[ -~]+", key) for key in api_keys):
        raise BadValue("a key of printable ASCII characters")
    return api_keys


def header_list(value: object) -> tuple[str, ...]:
    """Parses the values of a CORS header: separate words, or one JSON list as in vLLM."""
    items = names(value)
    if items and items[0].startswith("["):
        try:
            items = names(json.loads(" ".join(items)))
        except ValueError:
            raise BadValue("""a JSON list, such as '["https://example.com"]'""") from None
    if not all(re.fullmatch(r"[!-~]+", item) for item in items):
        raise BadValue("names in ASCII, with no space")
    return items


def lora_modules(value: object) -> tuple[str, ...]:
    """Parses LoRA adapters, each as NAME=PATH or as vLLM's JSON object. All are returned as NAME=PATH."""
    return tuple(_lora_module(item) for item in names(value))


LIST_PARSERS = (names, keys, header_list, lora_modules)


def _lora_module(item: str) -> str:
    error = BadValue("NAME=PATH for each LoRA adapter")
    if item.lstrip().startswith("{"):
        try:
            fields = json.loads(item)
            name = text(fields["name"])
            location = text(fields["path"])
        except (ValueError, KeyError):
            raise error from None
    else:
        name, _, location = item.partition("=")
    if not name.strip() or not location.strip() or "=" in name:
        raise error
    return f"{name.strip()}={location.strip()}"


def switch(value: object) -> bool:
    word = _lowercase(value)
    if word not in _SWITCHES:
        raise BadValue("true or false")
    return _SWITCHES[word]


class OneOf:
    """A parser for one of a few words. Each keyword is another spelling of the choice that is its value."""

    def __init__(self, *choices: str, **aliases: str) -> None:
        self.choices = choices
        self._meanings = {choice: choice for choice in choices} | aliases

    def __call__(self, value: object) -> str:
        word = _lowercase(value)
        if word not in self._meanings:
            raise BadValue("one of " + ", ".join(self.choices))
        return self._meanings[word]


def integer(value: object) -> int:
    return _parse_int(value, -(2**63), 2**63 - 1, "a whole number")


def count(value: object) -> int:
    return _parse_int(value, 1, 2**31 - 1, "a whole number from 1 up")


def index(value: object) -> int:
    return _parse_int(value, 0, 2**31 - 1, "a whole number from 0 up")


def length(value: object) -> int | None:
    """Parses a context length. As in vLLM, auto or -1 means the longest that fits, and gives None."""
    if _lowercase(value) in ("auto", "-1"):
        return None
    return count(value)


def size(value: object) -> int:
    return _parse_int(value, 1, 2**63 - 1, "a number of bytes, such as 4GiB", in_bytes=True)


def port(value: object) -> int:
    return _parse_int(value, 0, 65535, "a port from 0 to 65535")


def fixed_port(value: object) -> int:
    """Parses a port that others must know beforehand, so it cannot be 0."""
    return _parse_int(value, 1, 65535, "a port from 1 to 65535")


def host(value: object) -> str:
    """Parses the name or address of one host. An IPv6 address may be in brackets."""
    name = str(value).strip().removeprefix("[").removesuffix("]")
    is_well_formed = _HOST_NAME_OR_IPV4.fullmatch(name) or _IPV6.fullmatch(name)
    if not is_well_formed or name in ("0.0.0.0", "::"):
        raise BadValue("the name or IP address of one host, with no port")
    return name


def fraction(value: object) -> float:
    return _parse_float(value, 0.01, 1, "a number from 0.01 to 1, such as 0.9")


def seconds(value: object) -> float:
    """Parses a time that may be 0."""
    return _parse_float(value, 0, 1e9, "a number of seconds, such as 30")


def duration(value: object) -> float:
    """Parses a time that must be more than 0."""
    return _parse_float(value, 0.1, 1e9, "a number of seconds from 0.1 up, such as 60")


def amount(value: object) -> float:
    return _parse_float(value, 0, 1e9, "a number from 0 up")


def rate(value: object) -> float:
    """Parses requests a second. As in vLLM, inf means all at once."""
    number = _parse_float(value, 1e-3, math.inf, "a number from 0.001 up, such as 2.5")
    return min(number, 1e9)


def json_object(value: object) -> dict[str, Any]:
    """Parses a JSON object, or accepts a dict."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = None
    if not isinstance(value, dict):
        raise BadValue("a JSON object, in single quotes for the shell")
    return value


def template_variables(value: object) -> str:
    """Parses the variables for a chat template, and returns them as JSON."""
    variables = json_object(value)
    if variables.keys() & {"messages", "chat_template", "tools"}:
        raise BadValue("a JSON object without messages, chat_template and tools")
    return json_text(variables)


def json_text(value: object) -> str:
    """Parses a JSON object, and returns it as JSON."""
    try:
        return json.dumps(json_object(value), default=str)  # YAML reads a date as one.
    except (TypeError, ValueError):
        raise BadValue("a JSON object") from None


def url_prefix(value: object) -> str:
    """Parses the start of a URL's path. The result is empty, or has a slash before it and none after it."""
    prefix = str(value).strip().strip("/")
    if not isinstance(value, str) or not re.fullmatch(r"[\w.~@:+-]*(/[\w.~@:+-]+)*", prefix, re.ASCII):
        raise BadValue("a path with no host, such as /llm")
    return f"/{prefix}" if prefix else ""


def _lowercase(value: object) -> str:
    return str(value).strip().lower()


def _parse_int(value: object, low: int, high: int, expected: str, *, in_bytes: bool = False) -> int:
    """Parses a whole number with an optional unit, such as 8_192, 32k or, if `in_bytes`, 1.5GiB."""
    match = _NUMBER_WITH_UNIT.fullmatch(str(value).strip())
    if not match:
        raise BadValue(expected)
    digits, unit_name = match.groups()
    unit = _COUNT_UNITS.get(unit_name)
    if unit is None and in_bytes:
        unit = _BYTE_UNITS.get(unit_name.lower())
    if unit is None:
        raise BadValue(expected)
    # Without a unit, 32.768 or 32.000 is more likely a European thousand than a fraction. Only 32.0 is clear.
    if unit == 1 and "." in digits and not digits.endswith(".0"):
        raise BadValue(expected)
    number = Decimal(digits.replace("_", "")) * unit
    if not low <= number <= high:
        raise BadValue(expected)
    return int(number)


def _parse_float(value: object, low: float, high: float, expected: str) -> float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise BadValue(expected)
    try:
        number = float(value)
    except ValueError:
        raise BadValue(expected) from None
    if not low <= number <= high:  # This refuses NaN too.
        raise BadValue(expected)
    return number


def gibibytes(value: object) -> float:
    """Parses a number of GiB. It may also have a unit, as `size` takes them."""
    error = BadValue("a number of GiB, such as 64 or 0.5")
    try:
        number = float(str(value))
    except ValueError:
        try:
            has_unit = str(value).strip().lower().endswith(tuple(_BYTE_UNITS))
            number = size(value) / 2**30 if has_unit else math.nan
        except BadValue:
            raise error from None
    if not 0 <= number < 2**30:
        raise error
    return number
