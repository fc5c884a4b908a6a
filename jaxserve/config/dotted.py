"""Builds a JSON object from vLLM's dotted keys, as in `--speculative-config.method ngram`."""

import contextlib
import copy
import json
import re
from typing import Any

from jaxserve.config import parsers
from jaxserve.config.parsers import BadValue

_COUNT_WITH_SUFFIX = re.compile(r"\d+(\.\d+)?[kKmMgG]")
_PYTHON_WORDS = {"True": True, "False": False}  # To a chat template, the text "False" would be true.


def with_dotted_key(whole: object, path: str, text: str) -> dict[str, Any]:
    """Returns `whole` with the value at `path` set. `whole` is None, a dict or its JSON.

    A path that ends in + names a list, and adds the items that commas separate in `text`.
    """
    result = {} if whole is None else copy.deepcopy(parsers.json_object(whole))
    *parents, last = path.removesuffix("+").split(".")
    if not all([*parents, last]):
        raise BadValue("a key after each dot")
    inner = result
    for key in parents:
        if not isinstance(inner.get(key), dict):
            inner[key] = {}
        inner = inner[key]

    value = text.split(",") if path.endswith("+") else _typed(text)
    if isinstance(value, list) and isinstance(inner.get(last), list):
        value = inner[last] + value
    inner[last] = value
    return result


def _typed(text: str) -> Any:
    """Reads JSON, or a count such as 128K. Anything else is text."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    if _COUNT_WITH_SUFFIX.fullmatch(text):
        return parsers.size(text)
    return _PYTHON_WORDS.get(text, text)
