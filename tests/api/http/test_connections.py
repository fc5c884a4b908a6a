"""Connections cannot use up the descriptors, silent ones end, and a drain neither cuts a reply nor holds a client."""

import asyncio
import contextlib
import http.client
import json
import os
import signal
import socket
import ssl
import subprocess

import grpc
import pytest
import trustme
from aiohttp import web

from jaxserve import UnavailableError
from jaxserve.api import connection_limits
from jaxserve.api.http.connections import listening
from jaxserve.api.tls import Tls
from jaxserve.open_files import allow_many_open_files
from tests.support.checkpoints import expected
from tests.support.servers import SLOW_STEPS, until

CASE = expected("llama3-tiny")["cases"][0]
POST = b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 4\r\n\r\n"


@contextlib.asynccontextmanager
async def echoing(reply, tls=None):
    """A listener that answers each request with `reply`, once that future has it."""

    async def answer(request):
        await request.read()
        return web.Response(body=await reply)

    def refuse(error):
        return web.Response(status=400)

    app = web.Application()
    app.router.add_post("/", answer)
    async with listening(app, "127.0.0.1", 0, tls, refuse) as listener, asyncio.timeout(60):
        yield listener


async def connect(listener, sent, **options):
    reader, writer = await asyncio.open_connection("127.0.0.1", listener.port, **options)
    writer.write(sent)
    return reader, writer


@pytest.mark.parametrize("pressure", ["silence", "the connection limit"])
def test_idle_connections_and_stalled_uploads_are_closed_and_a_slow_reply_is_not(monkeypatch, pressure):
    async def test():
        reply = asyncio.Future()
        async with echoing(reply) as listener:
            waiting = await connect(listener, POST + b"1234")
            silent = [await connect(listener, sent) for sent in (b"", POST[:20], POST + b"12")]
            newcomers = [await connect(listener, POST + b"1234") for _ in range(3)]
            for reader, _ in silent:
                assert await reader.read() == b""
            reply.set_result(b"done")
            for reader, _ in (waiting, *newcomers):
                assert (await reader.readuntil(b"done")).startswith(b"HTTP/1.1 200")
            for _, writer in (waiting, *silent, *newcomers):
                writer.close()

    if pressure == "silence":
        monkeypatch.setattr(connection_limits, "IDLE_SECONDS", 1)
    else:
        monkeypatch.setattr(connection_limits, "max_http_connections", lambda: 4)
    asyncio.run(test())


@pytest.mark.parametrize("encrypted", [False, True])
def test_a_reply_counts_as_open_until_the_client_has_it(encrypted):
    authority = trustme.CA()
    server_side = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(server_side)
    client_side = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())

    async def test():
        reply = asyncio.Future()
        reply.set_result(bytes(30_000_000) + b"end")
        async with echoing(reply, (lambda: Tls(server_side, b"", b"")) if encrypted else None) as listener:
            reader, writer = await connect(listener, POST + b"1234", ssl=client_side if encrypted else None)
            await reader.readuntil(b"\r\n\r\n")
            await asyncio.sleep(0.1)
            assert listener.is_answering()
            assert (await reader.readexactly(30_000_003)).endswith(b"end")
            while listener.is_answering():
                await asyncio.sleep(0.01)
            writer.close()

    asyncio.run(test())


def endpoint(address):
    host, port = address.split(":")
    return host, int(port)


@pytest.mark.slow
def test_idle_connections_on_both_ports_leave_a_recovery_its_descriptors(serve):
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"
    server = serve("llama3-tiny", server_code=limit, engine_code=SLOW_STEPS).ready()
    stream = server.client.stream(CASE["prompt"], temperature=0, max_tokens=300, ignore_eos=True)
    tokens = next(stream).token_ids
    allow_many_open_files()
    with contextlib.ExitStack() as idle:
        for address in [server.http_address, server.address] * 300:
            idle.enter_context(socket.create_connection(endpoint(address)))
        assert server.get("/live")[0] == 200
        assert len(os.listdir(f"/proc/{server.process.pid}/fd")) < 240
        for child in server.children():  # The standby engine too, so that a process has to be started.
            os.kill(child, signal.SIGKILL)
        tokens += [token for chunk in stream for token in chunk.token_ids]
    assert (len(tokens), tokens[:24]) == (300, CASE["token_ids"])
    assert server.log.count("engine ready") == 2 and len(server.log.splitlines()) < 100


@pytest.mark.slow
def test_a_drain_lets_a_large_reply_be_read_slowly_and_sends_other_clients_away(serve):
    server = serve("llama3-tiny", "--shutdown-timeout=300").ready()
    asked = {"prompt": [7] * 400, "max_tokens": 1, "n": 24, "prompt_logprobs": 20}
    with (
        contextlib.closing(http.client.HTTPConnection(server.http_address)) as slow,
        contextlib.closing(http.client.HTTPConnection(server.http_address)) as kept,
        grpc.insecure_channel(server.address) as channel,
    ):
        slow.request("POST", "/v1/completions", json.dumps(asked))
        reply = slow.getresponse()
        kept.request("GET", "/version")
        assert kept.getresponse().read()
        states = []
        grpc.channel_ready_future(channel).result(60)
        channel.subscribe(states.append)

        server.process.terminate()
        until(lambda: grpc.ChannelConnectivity.IDLE in states)  # The server has sent GOAWAY.
        kept.request("POST", "/v1/completions", '{"prompt": "a"}')
        refusal = kept.getresponse()
        assert (refusal.status, refusal.will_close) == (503, True)
        assert server.grpc_health() == "NOT_SERVING"
        with pytest.raises(UnavailableError, match="draining"):
            server.client.generate("a")
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(4)
        body = reply.read()
    assert len(body) > 12_000_000 and len(json.loads(body)["choices"]) == 24
    assert server.process.wait(60) == 0 and "Traceback" not in server.log
