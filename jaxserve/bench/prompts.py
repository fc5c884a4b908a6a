"""The prompts of a run: made up to a length, or read from a file."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxserve.errors import StartupError

Prompt = str | list[int] | list[dict[str, Any]]

# A server does not tell the size of its vocabulary. These ids are in every one, and are no special tokens.
_IDS = range(40, 94)
# Each is one token in the tokenizers of real models.
_WORDS = (" the", " of", " and", " to", " in", " is", " that", " for", " it", " as", " was", " with", " be", " on")


def made_up(count: int, length: int, prefix: int, rng: random.Random, *, text: bool) -> list[Prompt]:
    """All begin with the same `prefix` tokens, and go on with `length` of their own."""
    if text:
        words = "".join(rng.choices(_WORDS, k=prefix))
        return [words + "".join(rng.choices(_WORDS, k=length)) for _ in range(count)]
    ids = rng.choices(_IDS, k=prefix)
    return [ids + rng.choices(_IDS, k=length) for _ in range(count)]


def read(path: Path, warn: Callable[[str], None]) -> list[Prompt]:
    """One on each line that is not blank: as JSON if the file's name or first line says so, or else as text."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise StartupError(
            f"--prompt-file {path} cannot be read: {reason}", "a file with a prompt on each line"
        ) from None
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not numbered:
        raise StartupError(f"--prompt-file {path} is empty", "a file with a prompt on each line")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not isinstance(_parse(numbered[0][1]), dict):
        return [line for _, line in numbered]
    given = {number: _parse(line) for number, line in numbered}
    found = [_prompt(each, f"line {number} of {path}") for number, each in given.items()]
    if any(map(is_chat, found)) and any(isinstance(prompt[0], int) for prompt in found):
        raise StartupError(f"{path} has both token ids and messages, which no one route takes", "a file for each")
    if unused := {key for each in given.values() if isinstance(each, dict) for key in each} - {"prompt", "messages"}:
        warn(f"these keys of {path} are not sent: {sorted(unused)[:8]}; --extra-body adds fields")
    return found


def is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt[0], dict)


def _parse(line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _prompt(given: object, where: str) -> Prompt:
    prompt = given.get("prompt", given.get("messages")) if isinstance(given, dict) else given
    items = prompt if isinstance(prompt, list) else [None]
    ids, chat = all(type(each) is int for each in items), all(type(each) is dict and "role" in each for each in items)
    if prompt and isinstance(prompt, str | list) and (isinstance(prompt, str) or ids or chat):
        return prompt
    fix = 'JSON Lines, each as {"prompt": "text"}, {"prompt": [1, 2]} or {"messages": [{"role": "user", ...}]}'
    raise StartupError(f"{where} holds no prompt", fix)
