"""Reads the values of settings, whether they come as text or as Python objects."""

import json
import math
import numbers
import os
import re
from decimal import Decimal
from typing import Any

# As in vLLM, 1k is 1000 and 1K is 1024.
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_BYTE_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9} | {
    f"{prefix}i{b}": 2**bits for prefix, bits in (("k", 10), ("m", 20), ("g", 30)) for b in ("", "b")
}
_SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class Expected(Exception):
    """Says what a value should have looked like."""


def text(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise Expected("one piece of text")
    return str(value)


def path(value: object) -> str:
    if os.path.expanduser(given := text(value)).startswith("~"):
        raise Expected("a path without ~, since that names no home folder here")
    return given


def names(value: object) -> tuple[str, ...]:
    return tuple(map(text, value if isinstance(value, list | tuple) else [value]))


def keys(value: object) -> tuple[str, ...]:
    """A secret that was made from a file often ends in a newline."""
    given = tuple(key.strip() for key in names(value))
    if not given or not all(re.fullmatch(r"[ -~]+", key) for key in given):
        raise Expected("a key of printable ASCII characters")
    return given


def header_list(value: object) -> tuple[str, ...]:
    """vLLM takes these as one JSON list."""
    given = names(value)
    if given and given[0].startswith("["):
        try:
            given = names(json.loads(" ".join(given)))
        except ValueError:
            raise Expected("""a JSON list, such as '["https://example.com"]'""") from None
    if not all(re.fullmatch(r"[!-~]+", name) for name in given):
        raise Expected("names in ASCII, with no space")
    return given


def adapters(value: object) -> tuple[str, ...]:
    """Each as NAME=PATH. vLLM also takes a JSON object."""
    given = []
    for each in names(value):
        try:
            entry = json.loads(each) if each.lstrip().startswith("{") else None
            name, path = (text(entry["name"]), text(entry["path"])) if entry else each.split("=", 1)
        except (ValueError, KeyError):
            name = path = ""
        if not name.strip() or not path.strip() or "=" in name:
            raise Expected("NAME=PATH for each adapter")
        given.append(f"{name.strip()}={path.strip()}")
    return tuple(given)


def switch(value: object) -> bool:
    if (word := str(value).strip().lower()) not in _SWITCHES:
        raise Expected("true or false")
    return _SWITCHES[word]


class Choice:
    def __init__(self, *choices: str, **aliases: str) -> None:
        self.choices = choices
        self._meanings = {choice: choice for choice in choices} | aliases

    def __call__(self, value: object) -> str:
        if (word := str(value).strip().lower()) not in self._meanings:
            raise Expected("one of " + ", ".join(self.choices))
        return self._meanings[word]


def _whole(value: object, low: int, high: int, expected: str, *, in_bytes: bool = False) -> int:
    if match := re.fullmatch(r"([-+]?\d[\d_]{0,30}(?:\.\d+)?) ?([a-zA-Z]*)", str(value).strip()):
        unit = _COUNT_UNITS.get(match[2]) or (_BYTE_UNITS.get(match[2].lower(), 0) if in_bytes else 0)
        number = Decimal(match[1].replace("_", "")) * unit
        # Without a unit, 32.768 is more likely a European thousand than a fraction; 32.000 is too.
        if unit and (unit > 1 or not re.search(r"\.(?!0$)", match[1])) and low <= number <= high:
            return int(number)
    raise Expected(expected)


def integer(value: object) -> int:
    return _whole(value, -(2**63), 2**63 - 1, "a whole number")


def count(value: object) -> int:
    return _whole(value, 1, 2**31 - 1, "a whole number from 1 up")


def index(value: object) -> int:
    return _whole(value, 0, 2**31 - 1, "a whole number from 0 up")


def length(value: object) -> int | None:
    """vLLM spells the longest that fits as auto or -1."""
    return None if str(value).strip().lower() in ("auto", "-1") else count(value)


def size(value: object) -> int:
    return _whole(value, 1, 2**63 - 1, "a number of bytes, such as 4GiB", in_bytes=True)


def port(value: object) -> int:
    return _whole(value, 0, 65535, "a port from 0 to 65535")


def fixed_port(value: object) -> int:
    return _whole(value, 1, 65535, "a port from 1 to 65535")


def host(value: object) -> str:
    name = str(value).strip().removeprefix("[").removesuffix("]")
    if not re.fullmatch(r"[\w.-]+|[\da-fA-F.]*(:[\da-fA-F.]*){2,}", name, re.ASCII) or name in ("0.0.0.0", "::"):
        raise Expected("the name or IP address of one host, with no port")
    return name


def _real(value: object, low: float, high: float, expected: str) -> float:
    try:
        number = float(value) if isinstance(value, str | numbers.Real) and not isinstance(value, bool) else math.nan
    except ValueError:
        number = math.nan
    if not low <= number <= high:
        raise Expected(expected)
    return number


def fraction(value: object) -> float:
    return _real(value, 0.01, 1, "a number from 0.01 to 1, such as 0.9")


def seconds(value: object) -> float:
    return _real(value, 0, 1e9, "a number of seconds, such as 30")


def duration(value: object) -> float:
    return _real(value, 0.1, 1e9, "a number of seconds from 0.1 up, such as 60")


def amount(value: object) -> float:
    return _real(value, 0, 1e9, "a number from 0 up")


def rate(value: object) -> float:
    """vLLM spells all at once as inf."""
    return min(_real(value, 1e-3, math.inf, "a number from 0.001 up, such as 2.5"), 1e9)


def json_object(value: object) -> dict[str, Any]:
    try:
        given = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise Expected("a JSON object, in single quotes for the shell")
    return given
