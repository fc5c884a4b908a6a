"""Checks the API key of a request, for both gRPC and HTTP."""

import hashlib
import hmac
from collections.abc import Sequence

from jaxserve_client.errors import AuthenticationError


class ApiKeys:
    """The server's API keys. It compares digests, so that timing reveals neither a key's prefix nor its length."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def check(self, authorization: str | None) -> int:
        """Takes the Authorization header. Returns the key's number, counted from 1, or 0 if the server has no keys."""
        if not self._digests:
            return 0
        scheme, _, key = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise AuthenticationError("this server needs an API key, sent as `Authorization: Bearer KEY`")
        digest = _digest(key.strip())
        matches = [hmac.compare_digest(digest, known) for known in self._digests]
        if not any(matches):
            raise AuthenticationError("the API key is wrong")
        return matches.index(True) + 1


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
