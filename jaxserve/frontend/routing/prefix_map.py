"""Estimates which prefixes a replica has in its KV cache, from the prompts and replies that it has run."""

import itertools
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from jaxserve.ipc.messages import EngineRequest

MAX_CHUNKS = 2**16  # For each replica. They stand for a million tokens or more, in about 10 MB.

# A chunk has 16 tokens, or 1/64 of the tokens before it if that is more. So a match is found to within 2% of its
# length, and 128,000 tokens make fewer than 400 chunks.
_MIN_CHUNK_TOKENS = 16
_CHUNK_DIVISOR = 64
_CHUNK_ENDS = [0]
while _CHUNK_ENDS[-1] < 2**24:
    _CHUNK_ENDS.append(_CHUNK_ENDS[-1] + max(_MIN_CHUNK_TOKENS, _CHUNK_ENDS[-1] // _CHUNK_DIVISOR))


class PrefixMatch(NamedTuple):
    num_tokens: int = 0
    # How many sequences have branched off at its end. A system prompt has many, and a conversation's last turn few.
    num_branches: int = 0


def hash_chunks(params: EngineRequest, output: Sequence[int] = ()) -> list[int]:
    """Returns a hash for each whole chunk of a prompt and its output. Each also covers all the tokens before it."""
    tokens = (*params.prompt, *output)
    chunk_hash = hash((params.cache_salt, params.lora_key))
    hashes = []
    for start, end in itertools.pairwise(_CHUNK_ENDS):
        if end > len(tokens):
            break
        chunk_hash = hash((chunk_hash, tokens[start:end]))
        hashes.append(chunk_hash)
    return hashes


class PrefixMap:
    """The chunks that one replica has run most recently. An error here costs a cache miss, and never a wrong reply."""

    def __init__(self) -> None:
        self._branches: OrderedDict[int, int] = OrderedDict()  # By chunk hash, least recently used first.

    def match(self, hashes: Sequence[int]) -> PrefixMatch:
        num_chunks = self._count_known(hashes)
        if not num_chunks:
            return PrefixMatch()
        return PrefixMatch(_CHUNK_ENDS[num_chunks], self._branches[hashes[num_chunks - 1]])

    def add(self, hashes: Sequence[int]) -> None:
        num_known = self._count_known(hashes)
        if 0 < num_known < len(hashes):
            self._branches[hashes[num_known - 1]] += 1
        for chunk_hash in reversed(hashes):  # The first chunk comes last, so that a chunk outlives those after it.
            self._branches.setdefault(chunk_hash, 0)
            self._branches.move_to_end(chunk_hash)
        while len(self._branches) > MAX_CHUNKS:
            self._branches.popitem(last=False)

    def clear(self) -> None:
        self._branches.clear()

    def _count_known(self, hashes: Sequence[int]) -> int:
        return bisect_left(hashes, True, key=lambda chunk_hash: chunk_hash not in self._branches)
