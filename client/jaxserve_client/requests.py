"""What a caller asks for, and the checks on it that need no model. The server builds these same objects."""

import difflib
import numbers
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from jaxserve_client.errors import InvalidRequestError

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

_INT32 = 2**31 - 1


def _refuse(name: str, expected: str, value: object) -> InvalidRequestError:
    shown = "a huge number" if isinstance(value, int) and abs(value) > 10**30 else reprlib.repr(value)
    return InvalidRequestError(f"{name} must be {expected}, not {shown}")


def _number(kind: type, low: float, high: float, expected: str) -> Callable[[str, Any], Any]:
    accepted = numbers.Integral if kind is int else numbers.Real

    def check(name: str, value: Any) -> Any:
        if not isinstance(value, accepted) or isinstance(value, bool) or not low <= value <= high:  # type: ignore[operator]
            raise _refuse(name, expected, value)
        return kind(value)

    return check


def _switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise _refuse(name, "True or False", value)
    return value


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise _refuse(name, "a string", value)
    try:
        value.encode()
    except UnicodeError:
        raise InvalidRequestError(f"{name} holds a lone surrogate, which is not text") from None
    return value


def _items(name: str, value: Any, expected: str) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise _refuse(name, expected, value)
    return list(value)


def _stops(name: str, value: Any) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else _items(name, value, "a string or a list of strings")
    if "" in stops:
        raise InvalidRequestError(f"{name} cannot hold an empty string")
    return tuple(_text(name, stop) for stop in stops)


def checked_ids(name: str, value: Any) -> list[int]:
    ids = _items(name, value, "a list of token ids")
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= _INT32:  # Quick, since prompts are long.
        return ids
    check = _number(int, 0, _INT32, "a token id, which is a whole number from 0 up")
    return [check(f"{name}[{index}]", token) for index, token in enumerate(ids)]


def _keyword(default: Any, check: Callable[[str, Any], Any]) -> Any:
    return field(default=default, metadata={"check": check})


@dataclass(frozen=True)
class SamplingParams:
    """The sampling keywords, each with the meaning that protos/ gives it. None leaves the choice to the server."""

    max_tokens: int | None = _keyword(None, _number(int, 1, _INT32, f"a whole number from 1 to {_INT32}"))
    temperature: float | None = _keyword(None, _number(float, 0, 1e30, "a number from 0 to 1e30"))
    top_p: float | None = _keyword(None, _number(float, sys.float_info.min, 1, "above 0 and at most 1"))
    top_k: int | None = _keyword(None, _number(int, -1, _INT32, f"a whole number from -1 to {_INT32}"))
    min_p: float | None = _keyword(None, _number(float, 0, 1, "a number from 0 to 1"))
    seed: int | None = _keyword(None, _number(int, -(2**63), 2**63 - 1, "a whole number that fits in 64 signed bits"))
    stop: Sequence[str] = _keyword((), _stops)
    stop_token_ids: Sequence[int] = _keyword((), checked_ids)
    include_stop_str_in_output: bool = _keyword(False, _switch)
    ignore_eos: bool = _keyword(False, _switch)
    skip_special_tokens: bool = _keyword(True, _switch)


_KEYWORDS = {keyword.name: keyword.metadata["check"] for keyword in fields(SamplingParams)}


@dataclass(frozen=True)
class Message:
    role: str
    content: str


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]


CheckedPrompt = str | list[int] | Chat


@dataclass(frozen=True)
class Request:
    prompt: CheckedPrompt
    sampling: SamplingParams
    model: str | None


def checked_request(prompt: Prompt, keywords: Mapping[str, Any], model: str | None) -> Request:
    for name in keywords.keys() - _KEYWORDS.keys():
        close = difflib.get_close_matches(name, _KEYWORDS, n=1, cutoff=0.8)
        hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(_KEYWORDS)}"
        raise InvalidRequestError(f"{name} is not a supported sampling keyword; {hint}")
    sampling = {name: _KEYWORDS[name](name, value) for name, value in keywords.items() if value is not None}
    return Request(checked_prompt(prompt), SamplingParams(**sampling), None if model is None else _text("model", model))


def checked_timeout(timeout: float | None) -> float | None:
    return None if timeout is None else _number(float, 0, 1e9, "a number of seconds")("timeout", timeout)


def checked_prompt(prompt: Prompt) -> CheckedPrompt:
    if isinstance(prompt, str):
        return _text("prompt", prompt)
    items = _items("prompt", prompt, "a string, a list of token ids or a list of chat messages")
    if not items:
        raise InvalidRequestError("prompt is empty")
    if isinstance(items[0], Mapping):
        return Chat([_message(f"messages[{index}]", item) for index, item in enumerate(items)])
    return checked_ids("prompt", items)


def _message(name: str, given: Any) -> Message:
    if not isinstance(given, Mapping):
        raise _refuse(name, "a dict with role and content", given)
    for key in given.keys() - {"role", "content"}:
        if given[key] is not None:
            raise InvalidRequestError(f"{name} has the key {key!r}, but only role and content are supported")
    if not given.get("role"):
        raise InvalidRequestError(f"{name} has no role")
    content = given.get("content")
    if not isinstance(content, str):
        parts = _items(f"{name}.content", content, "a string or a list of text parts")
        content = "\n".join(_part(f"{name}.content[{index}]", part) for index, part in enumerate(parts))
    return Message(_text(f"{name}.role", given["role"]), _text(f"{name}.content", content))


def _part(name: str, part: Any) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text":
        raise _refuse(name, 'a text part, {"type": "text", "text": ...}', part)
    return _text(f"{name}.text", part.get("text"))
