"""The host cache's memory: a table of equal blocks, which all engines of a host read and write at once.

There is no lock, because an engine may be killed or frozen at any point. An entry proves itself instead: each of its
blocks has a checksum over its key and its bytes, which the reader checks on its own copy. So a race between two engines
can lose an entry, but cannot make one wrong.

A key belongs to one set of blocks, in which the least recently used is replaced. The sets are large, so that all of
them keep their entries for about equally long: a prefix is of use only up to its first missing page.
"""

import hashlib
import mmap
import os
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from jaxserve_sharding.padding import ceil_div

_BLOCKS_PER_SET = 256
_KEY_BYTES = 32
_RECORD = np.dtype([("last_used", np.uint64), ("checksum", np.uint64), ("writer", np.uint64)])
_NO_KEY = bytes(_KEY_BYTES)
_FUTURE_NS = 60 * 10**9  # A time further ahead than this is damage, and counts as the oldest.


class WrittenBlock(NamedTuple):
    """A block whose bytes are in the table, and which no reader finds until it is published."""

    block: int
    key: bytes
    checksum: int
    claimed_at: int


class BlockTable:
    """The file holds the blocks' keys, then their records, and then their bytes. An entry is one block or several.

    The bytes go through system calls and are never mapped. So they do not count as the engine's memory, and a new
    engine has no page tables to build, nor a dead one any to free.
    """

    def __init__(self, descriptor: int, block_bytes: int, identity: bytes, writer: int) -> None:
        """Only tables with the same `identity` find each other's entries. `writer` marks those that this one writes."""
        self._descriptor = descriptor
        self._block_bytes = block_bytes
        self._identity = hashlib.sha256(identity).digest()
        self._writer = writer
        self._claiming = threading.Lock()  # For this process's own threads.

        capacity = self.capacity(os.fstat(descriptor).st_size, block_bytes)
        self._num_sets = max(capacity // _BLOCKS_PER_SET, 1)
        self._set_size = capacity // self._num_sets
        self.num_blocks = self._num_sets * self._set_size
        index_bytes = self.num_blocks * (_KEY_BYTES + _RECORD.itemsize)
        self._data_offset = ceil_div(index_bytes, mmap.PAGESIZE) * mmap.PAGESIZE
        self._index = mmap.mmap(descriptor, index_bytes)
        records = np.frombuffer(self._index, _RECORD, offset=self.num_blocks * _KEY_BYTES)
        self._last_used = records["last_used"]
        self._checksums = records["checksum"]
        self._writers = records["writer"]

    @staticmethod
    def capacity(file_bytes: int, block_bytes: int) -> int:
        """Returns the number of blocks that fit in a file. A table needs at least one."""
        return max(file_bytes - mmap.PAGESIZE, 0) // (block_bytes + _KEY_BYTES + _RECORD.itemsize)

    def has(self, key: bytes, num_bytes: int) -> bool:
        return all(self._find(block_key) is not None for block_key in self._block_keys(key, num_bytes))

    def touch(self, key: bytes, num_bytes: int) -> None:
        """Makes an entry the last to be replaced."""
        for block_key in self._block_keys(key, num_bytes):
            if (block := self._find(block_key)) is not None:
                self._last_used[block] = time.monotonic_ns()

    def forget(self, key: bytes, num_bytes: int) -> None:
        for block_key in self._block_keys(key, num_bytes):
            if (block := self._find(block_key)) is not None:
                self._empty(block)

    def forget_own(self) -> None:
        """Forgets all that was written under this table's `writer`, by whichever process."""
        for block in np.flatnonzero((self._writers == self._writer) & (self._last_used > 0)).tolist():
            self._empty(block)

    def write(self, key: bytes, buffers: Sequence[memoryview]) -> list[WrittenBlock]:
        """Writes an entry whose bytes are those of `buffers`, end to end."""
        written = []
        for block_key, parts in self._cut_into_blocks(key, buffers):
            block, claimed_at = self._claim(block_key)
            os.pwritev(self._descriptor, parts, self._offset(block))
            written.append(WrittenBlock(block, block_key, _checksum(block_key, parts), claimed_at))
        return written

    def publish(self, written: WrittenBlock) -> None:
        block = written.block
        if self._last_used[block] != written.claimed_at:  # Another entry has taken the block since.
            return
        if (duplicate := self._find(written.key)) is not None:
            self._empty(duplicate)
        self._checksums[block] = written.checksum
        self._writers[block] = self._writer
        self._set_key(block, written.key)

    def read(self, key: bytes, buffers: Sequence[memoryview]) -> bool:
        """Fills `buffers` with an entry. Returns False if it is absent or damaged, and they then hold nonsense."""
        for block_key, parts in self._cut_into_blocks(key, buffers):
            block = self._find(block_key)
            if block is None:
                return False
            self._last_used[block] = time.monotonic_ns()
            os.preadv(self._descriptor, parts, self._offset(block))
            if _checksum(block_key, parts) != int(self._checksums[block]):
                self.forget(key, sum(map(len, buffers)))
                return False
        return True

    def _block_keys(self, key: bytes, num_bytes: int) -> list[bytes]:
        num_blocks = max(ceil_div(num_bytes, self._block_bytes), 1)
        return [hashlib.sha256(self._identity + part.to_bytes(4) + key).digest() for part in range(num_blocks)]

    def _cut_into_blocks(self, key: bytes, buffers: Sequence[memoryview]) -> list[tuple[bytes, list[memoryview]]]:
        block_keys = self._block_keys(key, sum(map(len, buffers)))
        blocks: list[list[memoryview]] = [[] for _ in block_keys]
        position = 0
        for buffer in buffers:
            while buffer:
                index, offset = divmod(position, self._block_bytes)
                part = buffer[: self._block_bytes - offset]
                blocks[index].append(part)
                position += len(part)
                buffer = buffer[len(part) :]
        return list(zip(block_keys, blocks, strict=True))

    def _first_of_set(self, block_key: bytes) -> int:
        return int.from_bytes(block_key[:7]) % self._num_sets * self._set_size

    def _find(self, block_key: bytes) -> int | None:
        start = self._first_of_set(block_key) * _KEY_BYTES
        position = self._index.find(block_key, start, start + self._set_size * _KEY_BYTES)
        return None if position < 0 else position // _KEY_BYTES

    def _claim(self, block_key: bytes) -> tuple[int, int]:
        """Empties the least recently used block of the key's set. Returns it, and the time at which it was claimed."""
        first = self._first_of_set(block_key)
        with self._claiming:
            now = time.monotonic_ns()
            ages = np.uint64(now + _FUTURE_NS) - self._last_used[first : first + self._set_size]
            block = first + int(ages.argmax())
            self._last_used[block] = now
            self._set_key(block, _NO_KEY)
        return block, now

    def _empty(self, block: int) -> None:
        self._set_key(block, _NO_KEY)
        self._last_used[block] = 0

    def _set_key(self, block: int, block_key: bytes) -> None:
        self._index[block * _KEY_BYTES : (block + 1) * _KEY_BYTES] = block_key

    def _offset(self, block: int) -> int:
        return self._data_offset + block * self._block_bytes


def _checksum(block_key: bytes, parts: Sequence[memoryview]) -> int:
    checksum = xxhash.xxh3_64(block_key)
    for part in parts:
        checksum.update(part)
    return checksum.intdigest()
