"""Generates a benchmark's prompts at random, or reads them from a file."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxserve.errors import StartupError

BenchPrompt = str | list[int] | list[dict[str, Any]]  # A text, token ids or chat messages.

# A server does not report the size of its vocabulary. These ids are in every one, and none is a special token.
_TOKEN_IDS = range(40, 94)
# Each of these is one token in the tokenizers of real models.
_WORDS = (" the", " of", " and", " to", " in", " is", " that", " for", " it", " as", " was", " with", " be", " on")

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_FILE_FIX = "a file with a prompt on each line"


def random_prompts(count: int, length: int, prefix_len: int, rng: random.Random, *, text: bool) -> list[BenchPrompt]:
    """Returns prompts that share their first `prefix_len` tokens, and have `length` more tokens each."""
    if text:
        prefix_text = "".join(rng.choices(_WORDS, k=prefix_len))
        return [prefix_text + "".join(rng.choices(_WORDS, k=length)) for _ in range(count)]
    prefix_ids = rng.choices(_TOKEN_IDS, k=prefix_len)
    return [prefix_ids + rng.choices(_TOKEN_IDS, k=length) for _ in range(count)]


def read(path: Path, warn: Callable[[str], None]) -> list[BenchPrompt]:
    """Reads a prompt from each line that is not blank.

    The lines are JSON if the file's suffix says so or its first line is a JSON object. Otherwise they are plain text.
    """
    lines = _read_lines(path)
    first_line = next(iter(lines.values()))
    is_json = path.suffix.lower() in _JSON_SUFFIXES or isinstance(_parse_json(first_line), dict)
    if not is_json:
        return list(lines.values())

    prompts = []
    keys: set[str] = set()
    for number, line in lines.items():
        value = _parse_json(line)
        if isinstance(value, dict):
            keys.update(value)
            value = value.get("prompt", value.get("messages"))
        if not _is_prompt(value):
            fix = 'JSON Lines, each as {"prompt": "text"}, {"prompt": [1, 2]} or {"messages": [{"role": "user", ...}]}'
            raise StartupError(f"line {number} of {path} holds no prompt", fix)
        prompts.append(value)

    has_chats = any(is_chat(prompt) for prompt in prompts)
    has_token_ids = any(isinstance(prompt[0], int) for prompt in prompts)
    if has_chats and has_token_ids:
        raise StartupError(f"{path} has both token ids and messages, which no one route takes", "a file for each")
    unused_keys = sorted(keys - {"prompt", "messages"})
    if unused_keys:
        warn(f"these keys of {path} are not sent: {unused_keys[:8]}; --extra-body adds fields")
    return prompts


def is_chat(prompt: BenchPrompt) -> bool:
    return isinstance(prompt[0], dict)


def as_chat(prompt: BenchPrompt) -> BenchPrompt:
    """Wraps a text in a user message, and returns any other prompt as it is."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return prompt


def _read_lines(path: Path) -> dict[int, str]:
    """Returns the lines that are not blank, by line number."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"--prompt-file {path} cannot be read: {error.strerror}", _FILE_FIX) from None
    except UnicodeError:
        raise StartupError(f"--prompt-file {path} cannot be read: it is not UTF-8", _FILE_FIX) from None
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise StartupError(f"--prompt-file {path} is empty", _FILE_FIX)
    return lines


def _parse_json(line: str) -> Any:
    """Returns None for a line that is not JSON."""
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _is_prompt(value: object) -> bool:
    if not value:
        return False
    if isinstance(value, str):
        return True
    if not isinstance(value, list):
        return False
    are_token_ids = all(type(item) is int for item in value)
    are_messages = all(type(item) is dict and "role" in item for item in value)
    return are_token_ids or are_messages
