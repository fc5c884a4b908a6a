"""Knows how a model marks its reasoning. Tool calls that it drafts inside a reasoning block are only text."""

from collections.abc import Mapping, Sequence

START_TAG = "<think>"
END_TAG = "</think>"

_TAIL_TOKENS = 12  # These are enough for the start tag, a byte at a time, and the whitespace after it.


def prompt_opens_block(prompt: Sequence[int], pieces: Mapping[int, bytes]) -> bool:
    """Says whether a prompt ends with the start tag, so that the reply begins inside a reasoning block."""
    tail = b"".join(pieces.get(token, b"") for token in prompt[-_TAIL_TOKENS:])
    return tail.rstrip().endswith(START_TAG.encode())
