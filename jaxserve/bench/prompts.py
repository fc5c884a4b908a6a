"""The prompts of a run: made up to a length, or read from a file."""

import json
import random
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


def read(path: Path) -> list[Prompt]:
    """One on each line that is not blank. In a .jsonl file a line is JSON, and in any other it is the text itself."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise StartupError(
            f"--prompt-file {path} cannot be read: {reason}", "a file with a prompt on each line"
        ) from None
    as_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not numbered:
        raise StartupError(f"--prompt-file {path} is empty", "a file with a prompt on each line")
    return [_from_json(line, f"line {number} of {path}") if as_json else line for number, line in numbered]


def is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt[0], dict)


def _from_json(line: str, where: str) -> Prompt:
    try:
        given = json.loads(line)
    except (ValueError, RecursionError):
        given = None
    prompt = given.get("prompt", given.get("messages")) if isinstance(given, dict) else given
    if prompt and (isinstance(prompt, str) or (isinstance(prompt, list) and {*map(type, prompt)} in ({int}, {dict}))):
        return prompt
    fix = 'JSON Lines, each as {"prompt": "text"}, {"prompt": [1, 2]} or {"messages": [...]}'
    raise StartupError(f"{where} holds no prompt", fix)
