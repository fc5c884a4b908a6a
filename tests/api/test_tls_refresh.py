"""--enable-ssl-refresh, on both ports of a real server. Each certificate has an authority of its own."""

import contextlib
import http.client
import ssl

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc


def publish(folder, version, certificate):
    """Replaces the files as the kubelet does for a Secret: it writes a new folder, and swaps one symlink."""
    (folder / version).mkdir()
    certificate.cert_chain_pems[0].write_to_path(folder / version / "tls.crt")
    certificate.private_key_pem.write_to_path(folder / version / "tls.key")
    (folder / "..data_tmp").symlink_to(version)
    (folder / "..data_tmp").rename(folder / "..data")


def https_connection(server, authority):
    context = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    return contextlib.closing(http.client.HTTPSConnection(server.http_address, context=context))


def get_live(connection):
    connection.request("GET", "/live")
    reply = connection.getresponse()
    reply.read()
    return reply.status


def ports_signed_by(server, authority):
    ports = []
    with https_connection(server, authority) as connection, contextlib.suppress(ssl.SSLCertVerificationError):
        assert get_live(connection) == 200
        ports.append("http")
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    options = [("grpc.use_local_subchannel_pool", 1)]  # Otherwise it may reuse a connection.
    with grpc.secure_channel(server.address, credentials, options) as channel, contextlib.suppress(grpc.RpcError):
        health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        ports.append("grpc")
    return ports


@pytest.mark.slow
def test_both_ports_take_up_a_new_certificate_and_keep_the_old_one_while_the_files_are_bad(serve, tmp_path):
    first, second, third = (trustme.CA() for _ in range(3))
    chain_file = tmp_path / "tls.crt"
    key_file = tmp_path / "tls.key"
    for path in (chain_file, key_file):
        path.symlink_to(f"..data/{path.name}")
    publish(tmp_path, "v1", first.issue_cert("127.0.0.1"))
    flags = "--ssl-certfile", chain_file, "--ssl-keyfile", key_file, "--enable-ssl-refresh"
    server = serve("llama3-tiny", *flags).ready()
    assert ports_signed_by(server, first) == ["http", "grpc"]

    with https_connection(server, first) as open_connection:
        assert get_live(open_connection) == 200
        publish(tmp_path, "v2", second.issue_cert("127.0.0.1"))
        assert ports_signed_by(server, second) == ["http", "grpc"]
        assert ports_signed_by(server, first) == []
        assert get_live(open_connection) == 200

    # The third is written in place, step by step.
    certificate = third.issue_cert("127.0.0.1")
    chain = certificate.cert_chain_pems[0].bytes()
    steps = [
        lambda: chain_file.write_bytes(chain[: len(chain) // 2]),
        lambda: chain_file.write_bytes(chain),  # The key is still the second's.
        key_file.unlink,
    ]
    for num_warnings, step in enumerate(steps, 1):
        step()
        assert ports_signed_by(server, second) == ["http", "grpc"]
        assert server.log.count("the old TLS certificate stays in use") == num_warnings
    certificate.private_key_pem.write_to_path(key_file)
    assert ports_signed_by(server, third) == ["http", "grpc"]
