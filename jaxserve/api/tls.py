"""Loads and checks the TLS certificate and key that both ports use."""

import ssl
from pathlib import Path
from typing import NamedTuple

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError


class Tls(NamedTuple):
    """The server's TLS identity. HTTP uses the context, and gRPC uses the PEM bytes."""

    context: ssl.SSLContext
    key: bytes
    chain: bytes


def load_tls(config: Config) -> Tls | None:
    """Returns None if TLS is off. Without --ssl-keyfile, the key is read from the certificate's file."""
    if not config.ssl_certfile:
        return None
    chain_file = Path(config.ssl_certfile).expanduser()
    key_file = Path(config.ssl_keyfile or config.ssl_certfile).expanduser()
    chain = _read(chain_file, "--ssl-certfile")
    key = _read(key_file, "--ssl-keyfile")
    if b"BEGIN CERTIFICATE" not in chain:
        problem = f"--ssl-certfile {chain_file} holds no PEM certificate"
        raise StartupError(problem, "a file with BEGIN CERTIFICATE in it")
    if b"PRIVATE KEY" not in key:
        raise StartupError(f"{key_file} holds no PEM private key", "--ssl-keyfile, with the certificate's key")
    if b"ENCRYPTED" in key:
        raise StartupError(f"the key in {key_file} needs a password", f"openssl pkey -in {key_file} -out plain.key")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(chain_file, key_file)
    except ssl.SSLError as error:
        reason = error.reason or "damaged PEM"
        problem = f"{chain_file} and {key_file} are not a certificate and its key ({reason})"
        raise StartupError(problem, "check --ssl-certfile and --ssl-keyfile") from None
    return Tls(context, key, chain)


def _read(path: Path, flag: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise StartupError(f"{flag} {path} cannot be read: {error.strerror}", "check the path") from None
