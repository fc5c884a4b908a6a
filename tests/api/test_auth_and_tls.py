"""API keys and TLS, on both APIs."""

import asyncio
import ssl
import urllib.error
import urllib.request

import grpc
import openai
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from jaxserve import AsyncClient, AuthenticationError, Client, StartupError, UnavailableError
from jaxserve.api.tls import load_tls
from jaxserve.config.settings import Config
from tests.support.checkpoints import expected
from tests.support.servers import Server, jaxserve

CASE, KEY = expected("llama3-tiny")["cases"][0], "sk-hunter2"
ASKED = {"prompt": CASE["prompt"], "temperature": 0, "max_tokens": 24}


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pem"), trustme.CA()
    ours = authority.issue_cert("127.0.0.1")
    blobs = {"ca": authority.cert_pem, "cert": ours.cert_chain_pems[0], "key": ours.private_key_pem}
    for name, blob in (blobs | {"other-key": authority.private_key_pem}).items():
        blob.write_to_path(folder / name)
    return folder


@pytest.fixture(scope="module")
def secured(pem):
    flags = "--ssl-certfile", pem / "cert", "--ssl-keyfile", pem / "key", "--root-path", "/user/a@b"
    spy = "import os; print([value for value in os.environ.values() if 'hunter' in value])"
    with Server(pem / "server", "llama3-tiny", *flags, env={"VLLM_API_KEY": f"{KEY}\n"}, engine_code=spy) as server:
        yield server.ready()
        assert "hunter" not in server.log


def status(server, pem, route, method="GET", **headers):
    request = urllib.request.Request(f"https://{server.http_address}{route}", headers=headers, method=method)
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}),
        urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=pem / "ca")),
    )
    try:
        with opener.open(request) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def test_every_client_is_served_with_the_key_over_tls(secured, pem):
    async def ask():
        async with AsyncClient(secured.address, api_key=KEY, ca_file=pem / "ca") as client:
            return await client.generate(**ASKED)

    with Client(secured.address, api_key=KEY, ca_file=pem / "ca") as client:
        reply = client.generate(**ASKED)
    assert reply.token_ids == asyncio.run(ask()).token_ids == CASE["token_ids"]
    trusting = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=pem / "ca"))
    with openai.OpenAI(base_url=f"https://{secured.http_address}/v1", api_key=KEY, http_client=trusting) as http:
        assert http.completions.create(model="", **ASKED).choices[0].text == reply.text
        with pytest.raises(openai.AuthenticationError):
            http.with_options(api_key=KEY + "3").completions.create(model="", **ASKED)
    chat = "chat", "Hi", "--max-tokens=2", "--server", secured.address, "--ca-file", pem / "ca"
    assert jaxserve(*chat, env={"JAXSERVE_API_KEY": KEY}).returncode == 0
    refused = jaxserve(*chat)
    assert refused.returncode == 2 and "--api-key" in refused.stderr


@pytest.mark.parametrize("header", [None, "Bearer", "Bearer sk-hunter", KEY, f"Basic {KEY}", "Bearer \xff"])
def test_without_the_key_http_gives_only_health_and_metrics(secured, pem, header):
    headers = {"Authorization": header} if header else {}
    for route in ("/v1/models", "/v1/completions", "/tokenize", "/detokenize", "/version", "/health/../version", "/x"):
        assert {status(secured, pem, route, method, **headers) for method in ("GET", "POST", "OPTIONS")} == {401}
    assert {
        status(secured, pem, route, **headers) for route in ("/ready", "/health/", "/live", "/ping", "/metrics")
    } == {200}


def test_a_browsers_preflight_needs_no_key(secured, pem):
    asks = {"Origin": "http://localhost", "Access-Control-Request-Method": "POST"}
    assert status(secured, pem, "/v1/completions", "OPTIONS", **asks) == 204


@pytest.mark.parametrize("key", [None, KEY[:-1]])
def test_without_the_key_grpc_gives_only_health(secured, pem, key):
    with Client(secured.address, api_key=key, ca_file=pem / "ca") as client:
        for call in (lambda: client.generate("a"), lambda: client.tokenize("a"), client.model_info):
            with pytest.raises(AuthenticationError, match="API key"):
                call()
    with grpc.secure_channel(secured.address, grpc.ssl_channel_credentials((pem / "ca").read_bytes())) as channel:
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            ProtoReflectionDescriptorDatabase(channel).get_services()


@pytest.mark.parametrize("command", ["chat", "bench over gRPC", "bench over HTTP"])
def test_chat_and_bench_name_the_flag_for_an_untrusted_certificate_or_a_wrong_key(secured, pem, command):
    words = {
        "chat": ["chat", "Hi", "--server", secured.address],
        "bench over gRPC": ["bench", "--server", secured.address],
        "bench over HTTP": ["bench", "--base-url", f"https://{secured.http_address}"],
    }[command]
    assert "try: --ca-file" in jaxserve(*words, "--tls").stderr
    assert "try: the server's key" in jaxserve(*words, "--ca-file", pem / "ca", "--api-key=wrong").stderr


def test_a_client_that_disagrees_about_tls_is_told_how(secured, server):
    for address, tls, words in [
        (secured.address, False, "tls=True"),
        (secured.address, True, "not from a trusted authority"),
        (server.address, True, "does not speak TLS"),
    ]:
        with Client(address, api_key=KEY, tls=tls) as client, pytest.raises(UnavailableError, match=words):
            client.model_info()


@pytest.mark.parametrize(
    ("certificate", "key", "words"),
    [
        ("absent", "key", "--ssl-certfile .* cannot be read"),
        ("key", "cert", "no PEM certificate"),
        ("cert", None, "no PEM private key"),
        ("cert", "other-key", "not a certificate and its key"),
    ],
)
def test_files_that_cannot_serve_tls_are_refused_by_name(pem, certificate, key, words):
    with pytest.raises(StartupError, match=words):
        load_tls(Config(model="m", ssl_certfile=str(pem / certificate), ssl_keyfile=key and str(pem / key)))


@pytest.mark.parametrize("prefix", ["", "/user/a@b"])
def test_routes_answer_with_and_without_the_root_path_and_need_the_same_key(secured, pem, prefix):
    assert status(secured, pem, f"{prefix}/health") == status(secured, pem, f"{prefix}/metrics/") == 200
    assert status(secured, pem, f"{prefix}/v1/models") == 401
    assert status(secured, pem, f"{prefix}/v1/models", Authorization=f"Bearer {KEY}") == 200
    assert status(secured, pem, f"{prefix}x/v1/models" if prefix else "/user/health", **{"x-api-key": KEY}) == 404
