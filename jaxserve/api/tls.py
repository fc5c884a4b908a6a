"""Loads and checks the TLS certificate and key that both ports use, and takes up new ones."""

import functools
import logging
import ssl
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError

log = logging.getLogger("jaxserve")


class Tls(NamedTuple):
    """The server's TLS identity. HTTP uses the context, and gRPC uses the PEM bytes."""

    context: ssl.SSLContext
    key: bytes
    chain: bytes


TlsSource = Callable[[], Tls]  # It returns the identity for a new connection.


class _PemFiles(NamedTuple):
    chain_file: Path
    key_file: Path

    def read(self) -> tuple[bytes, bytes]:
        return _read(self.chain_file, "--ssl-certfile"), _read(self.key_file, "--ssl-keyfile")


class _RefreshedTls:
    """Reads the files for each new connection. That follows any way of replacing them, such as a swap of symlinks."""

    def __init__(self, files: _PemFiles) -> None:
        self._files = files
        self._tls = _load(files, *files.read())
        self._last_problem: str | None = None
        self._lock = threading.Lock()  # gRPC calls from its own threads.

    def __call__(self) -> Tls:
        with self._lock:
            try:
                self._refresh()
                self._last_problem = None
            except StartupError as error:
                if error.problem != self._last_problem:
                    log.warning("the old TLS certificate stays in use: %s", error.problem)
                self._last_problem = error.problem
            return self._tls

    def _refresh(self) -> None:
        chain, key = self._files.read()
        if (chain, key) == (self._tls.chain, self._tls.key):
            return
        tls = _load(self._files, chain, key)
        if self._files.read() == (chain, key):  # OpenSSL reads the files itself, and must have checked these bytes.
            self._tls = tls
            log.info("new connections get the new TLS certificate in %s", self._files.chain_file)


_shared_refreshed_tls = functools.cache(_RefreshedTls)  # Both ports get the same one, so they never disagree.


def load_tls(config: Config) -> TlsSource | None:
    """Returns None if TLS is off. Without --ssl-keyfile, the key is read from the certificate's file."""
    if not config.ssl_certfile:
        return None
    chain_file = Path(config.ssl_certfile).expanduser()
    key_file = Path(config.ssl_keyfile or config.ssl_certfile).expanduser()
    files = _PemFiles(chain_file, key_file)
    if config.enable_ssl_refresh:
        return _shared_refreshed_tls(files)
    tls = _load(files, *files.read())
    return lambda: tls


def _load(files: _PemFiles, chain: bytes, key: bytes) -> Tls:
    chain_file, key_file = files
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
    except OSError as error:
        reason = error.strerror
        if isinstance(error, ssl.SSLError):
            reason = error.reason or "damaged PEM"
        problem = f"{chain_file} and {key_file} are not a certificate and its key ({reason})"
        raise StartupError(problem, "check --ssl-certfile and --ssl-keyfile") from None
    return Tls(context, key, chain)


def _read(path: Path, flag: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise StartupError(f"{flag} {path} cannot be read: {error.strerror}", "check the path") from None
