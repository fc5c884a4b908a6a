"""Checks single values of a request.

A check takes a field's name and value. It returns the value, or raises an InvalidRequestError that names the field.
"""

import json
import math
import numbers
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxserve_client.errors import InvalidRequestError

Check = Callable[[str, Any], Any]

MAX_INT32 = 2**31 - 1

# Stop strings are searched for after every token, on the thread that all streams share.
_MAX_STOP_STRINGS = 256
_MAX_STOP_LENGTH = 1024
_MAX_LOGIT_BIAS = 100


def invalid(name: str, problem: str) -> InvalidRequestError:
    """Returns the error for a field. If `name` is a path such as `messages[2].role`, `param` is its first part."""
    param = re.split(r"[.\[]", name)[0]
    return InvalidRequestError(f"{name} {problem}", param)


def wrong_value(name: str, expected: str, value: object) -> InvalidRequestError:
    """Returns an error that says what the field must be, and what it is."""
    if isinstance(value, int) and abs(value) > 10**30:
        return invalid(name, f"must be {expected}, not a huge number")
    return invalid(name, f"must be {expected}, not {reprlib.repr(value)}")


def number(low: float, high: float, expected: str) -> Check:
    """Returns a check for a number from `low` to `high`. `expected` describes that range in the error."""

    def check(name: str, value: Any) -> float:
        if not _is_number(value) or not low <= value <= high:
            raise wrong_value(name, expected, value)
        return float(value)

    return check


def integer(low: int, high: int = MAX_INT32) -> Check:
    """Returns a check for a whole number from `low` to `high`. It accepts a float such as 3.0."""

    def check(name: str, value: Any) -> int:
        if not _is_number(value) or not low <= value <= high or value != int(value):
            is_too_high = _is_number(value) and value > high
            if high == MAX_INT32 and not is_too_high:  # A server may have a lower limit, so this one would mislead.
                raise wrong_value(name, f"a whole number of at least {low}", value)
            raise wrong_value(name, f"a whole number from {low} to {high}", value)
        return int(value)

    return check


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise wrong_value(name, "true or false", value)
    return value


def one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> Any:
        if value not in choices:
            raise wrong_value(name, f"one of {', '.join(choices)}", value)
        return value

    return check


def text(name: str, value: Any) -> str:
    """Accepts a string that can be encoded as UTF-8."""
    if not isinstance(value, str):
        raise wrong_value(name, "a string", value)
    try:
        value.encode()
    except UnicodeError:
        raise invalid(name, "holds a lone surrogate, which is not text") from None
    return value


def identifier(name: str, value: Any) -> str:
    """Accepts a string that is safe in a log line and in a header."""
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]{1,256}", value):
        raise wrong_value(name, "1 to 256 printable ASCII characters, with no space", value)
    return value


def as_list(name: str, value: Any, expected: str) -> list[Any]:
    """Accepts any iterable but a string, bytes or a mapping."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise wrong_value(name, expected, value)
    return list(value)


def text_or_list(name: str, value: Any, expected: str) -> str | list[Any]:
    """Reads an iterable once, so that it can be looked at twice. An array's items become Python's own values."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str):
        return value
    return as_list(name, value, expected)


def stop_strings(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        value = [value]
    strings = as_list(name, value, "a string or a list of strings")
    if len(strings) > _MAX_STOP_STRINGS:
        raise invalid(name, f"may hold {_MAX_STOP_STRINGS} strings, not {len(strings)}")
    for string in strings:
        text(name, string)
        if not 1 <= len(string) <= _MAX_STOP_LENGTH:
            raise invalid(name, f"may hold only strings of 1 to {_MAX_STOP_LENGTH} characters")
    return tuple(strings)


_token_id = integer(0)
_any_number = number(-math.inf, math.inf, "a number")


def token_ids(name: str, value: Any) -> list[int]:
    ids = as_list(name, value, "a list of token ids")
    # Prompts are long, so the usual case is checked without a Python call for each token.
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= MAX_INT32:
        return ids
    return [_token_id(f"{name}[{index}]", token) for index, token in enumerate(ids)]


def logit_bias(name: str, value: Any) -> dict[int, float]:
    """Accepts a map from token ids to biases, and clamps the biases."""
    if not isinstance(value, Mapping):
        raise wrong_value(name, "a map from token ids to numbers", value)
    biases = {}
    for key, bias in value.items():
        if isinstance(key, str) and re.fullmatch("[0-9]{1,10}", key):  # JSON's keys are strings.
            key = int(key)
        token = _token_id(f"{name}[key]", key)
        if _is_number(bias):
            bias = min(max(bias, -_MAX_LOGIT_BIAS), _MAX_LOGIT_BIAS)
        biases[token] = _any_number(f"{name}[{token}]", bias)
    return biases


def json_object(name: str, value: Any) -> dict[str, Any]:
    """Accepts a mapping that can be written as JSON, and returns a copy that holds only JSON's types."""
    if not isinstance(value, Mapping):
        raise wrong_value(name, "a JSON object", value)
    try:
        encoded = json.dumps(dict(value), ensure_ascii=False, allow_nan=False)
        text(name, encoded)
        return dict(json.loads(encoded))
    except (TypeError, ValueError, RecursionError):
        raise wrong_value(name, "a JSON object", value) from None


def parsed_json(name: str, value: str) -> Any:
    try:
        return json.loads(value)
    except ValueError as error:
        raise invalid(name, f"is not JSON: {error}") from None
    except RecursionError:
        raise invalid(name, "is nested too deeply") from None
