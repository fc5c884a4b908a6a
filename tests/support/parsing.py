"""Runs a reply's text through the parser, with no tokenizer and no server."""

import itertools
from typing import NamedTuple

from jaxserve.parsers.reply_parser import ReplyParser
from jaxserve_client.replies import join_calls


class Parsed(NamedTuple):
    reasoning: str
    text: str
    calls: list  # Pairs of a name and the text of its arguments.


def split(text, sizes):
    chunks = []
    start = 0
    for size in itertools.cycle(sizes):
        if start >= len(text):
            return chunks
        chunks.append(text[start : start + size])
        start += size


def parse(settings, text, sizes=(10**9,), *, cut_off=False):
    """Feeds the text in chunks of these sizes, and joins what comes out after each."""
    parser = ReplyParser(settings)
    reasoning, texts, parts = [], [], []
    for chunk in [*split(text, sizes), None]:
        if chunk is None:
            parser.end(cut_off=cut_off)
        else:
            parser.push(chunk)
        reasoning.append(parser.output.take_reasoning())
        texts.append(parser.output.take_text())
        parts += parser.output.take_calls()
    calls = join_calls(parts)
    assert [call.index for call in calls] == [*range(len({part.id for part in parts if part.id}))]
    return Parsed("".join(reasoning), "".join(texts), [(call.name, call.arguments) for call in calls])
