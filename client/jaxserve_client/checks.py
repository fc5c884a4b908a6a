"""Checks of single values. Each takes a field's name and value, and returns the value or refuses it by that name."""

import json
import numbers
import re
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxserve_client.errors import InvalidRequestError

Check = Callable[[str, Any], Any]

INT32 = 2**31 - 1
LARGEST, SMALLEST = sys.float_info.max, sys.float_info.min


def invalid(name: str, complaint: str) -> InvalidRequestError:
    """`name` may go on into a field, as `messages[2].role` does."""
    return InvalidRequestError(f"{name} {complaint}", re.split(r"[.\[]", name)[0])


def refuse(name: str, expected: str, value: object) -> InvalidRequestError:
    shown = "a huge number" if isinstance(value, int) and abs(value) > 10**30 else reprlib.repr(value)
    return invalid(name, f"must be {expected}, not {shown}")


def real(low: float, high: float, expected: str) -> Check:
    def check(name: str, value: Any) -> float:
        if not _is_number(value) or not low <= value <= high:
            raise refuse(name, expected, value)
        return float(value)

    return check


def whole(low: int, high: int = INT32) -> Check:
    def check(name: str, value: Any) -> int:
        if not _is_number(value) or not low <= value <= high or value != int(value):
            raise refuse(name, f"a whole number from {low} to {high}", value)
        return int(value)

    return check


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise refuse(name, "true or false", value)
    return value


def one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> Any:
        if value not in choices:
            raise refuse(name, f"one of {', '.join(choices)}", value)
        return value

    return check


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise refuse(name, "a string", value)
    try:
        value.encode()
    except UnicodeError:
        raise invalid(name, "holds a lone surrogate, which is not text") from None
    return value


def identifier(name: str, value: Any) -> str:
    """Safe in a log line and in a header."""
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]{1,256}", value):
        raise refuse(name, "1 to 256 printable ASCII characters, with no space", value)
    return value


def items(name: str, value: Any, expected: str) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise refuse(name, expected, value)
    return list(value)


def stops(name: str, value: Any) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else items(name, value, "a string or a list of strings")
    if len(strings) > 256:  # They are looked for after every token, on the thread that all streams share.
        raise invalid(name, f"may hold 256 strings, not {len(strings)}")
    if not all(1 <= len(text(name, string)) <= 1024 for string in strings):
        raise invalid(name, "may hold only strings of 1 to 1024 characters")
    return tuple(strings)


_token_id = whole(0)


def token_ids(name: str, value: Any) -> list[int]:
    ids = items(name, value, "a list of token ids")
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= INT32:  # Quick, since prompts are long.
        return ids
    return [_token_id(f"{name}[{index}]", token) for index, token in enumerate(ids)]


def biases(name: str, value: Any) -> dict[int, float]:
    """JSON writes a key as a string."""
    if not isinstance(value, Mapping):
        raise refuse(name, "a map from token ids to numbers", value)
    number, checked = real(-float("inf"), float("inf"), "a number"), {}
    for key, bias in value.items():
        token = _token_id(
            f"{name}[key]", int(key) if isinstance(key, str) and re.fullmatch("[0-9]{1,10}", key) else key
        )
        checked[token] = number(f"{name}[{token}]", min(max(bias, -100), 100) if _is_number(bias) else bias)
    return checked


def json_object(name: str, value: Any) -> dict[str, Any]:
    try:
        if isinstance(value, Mapping):
            return dict(json.loads(text(name, json.dumps(dict(value), ensure_ascii=False, allow_nan=False))))
    except (TypeError, ValueError, RecursionError):
        pass
    raise refuse(name, "a JSON object", value)


def parsed_json(name: str, value: str) -> Any:
    try:
        return json.loads(value)
    except ValueError as error:
        raise invalid(name, f"is not JSON: {error}") from None
    except RecursionError:
        raise invalid(name, "is nested too deeply") from None
