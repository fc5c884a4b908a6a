"""What keeps strangers out of both doors: API keys and TLS."""

import hashlib
import hmac
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve_client.errors import AuthenticationError


class Keys:
    """Digests are compared, so that the time taken shows neither a key's start nor its length."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def check(self, authorization: str | None) -> int:
        """Returns the key's number, counted from 1, or 0 if the server has no keys."""
        if not self._digests:
            return 0
        scheme, _, given = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise AuthenticationError("this server needs an API key, sent as `Authorization: Bearer KEY`")
        digest = _digest(given.strip())
        matches = [hmac.compare_digest(digest, known) for known in self._digests]
        if not any(matches):
            raise AuthenticationError("the API key is wrong")
        return matches.index(True) + 1


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


class Tls(NamedTuple):
    context: ssl.SSLContext
    key: bytes
    chain: bytes


def load_tls(config: Config) -> Tls | None:
    if not config.ssl_certfile:
        return None
    chain_file, key_file = Path(config.ssl_certfile), Path(config.ssl_keyfile or config.ssl_certfile)
    chain_file, key_file = chain_file.expanduser(), key_file.expanduser()
    chain, key = _read(chain_file, "--ssl-certfile"), _read(key_file, "--ssl-keyfile")
    if b"BEGIN CERTIFICATE" not in chain:
        raise StartupError(
            f"--ssl-certfile {chain_file} holds no PEM certificate", "a file with BEGIN CERTIFICATE in it"
        )
    if b"PRIVATE KEY" not in key:
        raise StartupError(f"{key_file} holds no PEM private key", "--ssl-keyfile, with the certificate's key")
    if b"ENCRYPTED" in key:
        raise StartupError(f"the key in {key_file} needs a password", f"openssl pkey -in {key_file} -out plain.key")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(chain_file, key_file)
    except ssl.SSLError as error:
        problem = f"{chain_file} and {key_file} are not a certificate and its key ({error.reason or 'damaged PEM'})"
        raise StartupError(problem, "check --ssl-certfile and --ssl-keyfile") from None
    return Tls(context, key, chain)


def _read(path: Path, flag: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise StartupError(f"{flag} {path} cannot be read: {error.strerror}", "check the path") from None
