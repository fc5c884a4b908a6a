"""The table of blocks, in real shared memory."""

import hashlib
import os
import signal
import subprocess
import sys
import time

import pytest

from jaxserve.engine.kv_cache.host.table import BlockTable
from tests.support.simulated_copies import shared_memory

BLOCK = 4096


@pytest.fixture
def memory():
    with shared_memory(2**22) as file:
        yield file.fileno()


def content(key, num_bytes=BLOCK):
    return hashlib.shake_128(key).digest(num_bytes)


def store(table, key, num_bytes=BLOCK):
    data = memoryview(content(key, num_bytes))
    for written in table.write(key, [data[:100], data[100:]]):
        table.publish(written)


def load(table, key, num_bytes=BLOCK):
    data = bytearray(num_bytes)
    return bytes(data) if table.read(key, [memoryview(data)[:7], memoryview(data)[7:]]) else None


@pytest.mark.parametrize("num_bytes", [0, 1, BLOCK, BLOCK + 1, 9 * BLOCK])
def test_another_table_with_the_same_identity_reads_an_entry_and_no_other_does(memory, num_bytes):
    store(BlockTable(memory, BLOCK, b"model", writer=0), b"key", num_bytes)
    same = BlockTable(memory, BLOCK, b"model", writer=1)
    assert load(same, b"key", num_bytes) == content(b"key", num_bytes)
    assert load(same, b"other key", num_bytes) is None
    assert load(BlockTable(memory, BLOCK, b"other weights", writer=0), b"key", num_bytes) is None


def test_an_entry_is_absent_until_all_of_its_blocks_are_published(memory):
    table = BlockTable(memory, BLOCK, b"", writer=0)
    for written in table.write(b"key", [memoryview(content(b"key", 3 * BLOCK))]):
        assert not table.has(b"key", 3 * BLOCK) and load(table, b"key", 3 * BLOCK) is None
        table.publish(written)
    assert load(table, b"key", 3 * BLOCK) == content(b"key", 3 * BLOCK)


def test_an_entry_with_one_wrong_bit_is_refused_and_forgotten(memory):
    table = BlockTable(memory, BLOCK, b"", writer=0)
    store(table, b"key")
    offset = os.pread(memory, 2**22, 0).index(content(b"key")) + 2000
    os.pwrite(memory, bytes([content(b"key")[2000] ^ 1]), offset)
    assert table.has(b"key", BLOCK) and load(table, b"key") is None and not table.has(b"key", BLOCK)


def test_a_full_table_keeps_what_was_used_last_and_the_file_does_not_grow(memory):
    table = BlockTable(memory, BLOCK, b"", writer=0)
    keys = [str(number).encode() for number in range(3 * table.num_blocks)]
    for key in keys:
        store(table, key)
        table.touch(keys[0], BLOCK)
    recent = keys[-table.num_blocks * 4 // 5 :]
    assert all(load(table, key) == content(key) for key in [keys[0], *recent])
    assert not any(table.has(key, BLOCK) for key in keys[1 : table.num_blocks])
    assert os.fstat(memory).st_size == 2**22 and table.num_blocks * BLOCK > 0.98 * 2**22


def test_a_replica_forgets_what_its_own_engines_wrote_and_nothing_else(memory):
    for writer in range(2):
        store(BlockTable(memory, BLOCK, b"", writer), bytes([writer]))
    table = BlockTable(memory, BLOCK, b"", writer=0)
    table.forget_own()
    assert (load(table, bytes([0])), load(table, bytes([1]))) == (None, content(bytes([1])))


WRITER = """
import hashlib, random, sys
from jaxserve.engine.kv_cache.host.table import BlockTable
table = BlockTable(int(sys.argv[1]), 2**18, b"", writer=0)
contents = {bytes([key]): hashlib.shake_128(bytes([key])).digest(2**18) for key in range(40)}
print(flush=True)
while True:
    key = bytes([random.randrange(40)])
    for written in table.write(key, [memoryview(contents[key])]):
        table.publish(written)
"""


@pytest.mark.slow
def test_no_read_is_torn_while_other_processes_write_freeze_and_die(memory):
    """The table has 15 blocks for 40 keys, so blocks are replaced under the reader all the time."""
    table = BlockTable(memory, 2**18, b"", writer=0)
    contents = {bytes([key]): content(bytes([key]), 2**18) for key in range(40)}
    command = [sys.executable, "-c", WRITER, str(memory)]
    writers = [subprocess.Popen(command, pass_fds=[memory], stdout=subprocess.PIPE) for _ in range(2)]
    try:
        for writer in writers:
            writer.stdout.readline()
        for fault in (signal.SIGCONT, signal.SIGSTOP, signal.SIGKILL):
            writers[0].send_signal(fault)
            num_hits = 0
            deadline = time.monotonic() + 120
            while num_hits < 3000:
                assert time.monotonic() < deadline
                for key, expected in contents.items():
                    data = load(table, key, 2**18)
                    assert data in (None, expected)
                    num_hits += data is not None
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
