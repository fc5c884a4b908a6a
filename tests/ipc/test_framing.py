"""Both readers return the messages that were written, however the bytes are cut up."""

import asyncio
import os
import socket

import msgspec
import pytest

from jaxserve.ipc.framing import BlockingReader, FrameTooLarge, Link, LinkClosed, frame, read_frame

decode = msgspec.msgpack.decode


def test_a_link_returns_only_whole_messages_and_raises_when_it_is_closed():
    sender, receiver = socket.socketpair()
    with receiver:
        link = Link(receiver, decode)
        with sender:
            data = frame("one") + frame("two") + frame("three")
            sender.sendall(data[:-1])
            assert link.receive(wait=0, limit=1) == ["one"]
            assert link.receive(wait=0) == ["two"]
            assert link.receive(wait=0.01) == []
            sender.sendall(data[-1:])
            assert link.receive(wait=None) == ["three"]
        with pytest.raises(LinkClosed):
            link.receive(wait=None)


def test_a_pipe_yields_every_message_that_was_written_before_it_closed():
    read_end, write_end = os.pipe()
    os.write(write_end, frame("one") + frame("two"))
    os.close(write_end)
    assert list(BlockingReader(read_end, decode)) == ["one", "two"]
    os.close(read_end)


def test_the_asyncio_reader_refuses_a_frame_over_its_limit():
    async def read():
        reader = asyncio.StreamReader()
        reader.feed_data(frame("short") + frame("x" * 100))
        assert decode(await read_frame(reader, max_bytes=50)) == "short"
        with pytest.raises(FrameTooLarge):
            await read_frame(reader, max_bytes=50)

    asyncio.run(read())
