"""Checks the API key of a request, for both gRPC and HTTP."""

import hashlib
import hmac
from collections.abc import Sequence

from jaxserve_client.errors import AuthenticationError


class ApiKeys:
    """The server's API keys. It compares digests, so that timing reveals neither a key's prefix nor its length."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def check(self, authorization: str | None, x_api_key: str | None = None) -> int:
        """Takes those two headers. Returns the key's number, counted from 1, or 0 if the server has no keys.

        Anthropic's clients may send both, and then one right key is enough.
        """
        if not self._digests:
            return 0
        scheme, _, bearer_key = (authorization or "").partition(" ")
        keys = [bearer_key] if scheme.lower() == "bearer" else []
        if x_api_key is not None:
            keys.append(x_api_key)
        if not keys:
            raise AuthenticationError(
                "this server needs an API key, sent as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            )
        for key in keys:
            digest = _digest(key.strip())
            matches = [hmac.compare_digest(digest, known) for known in self._digests]
            if any(matches):
                return matches.index(True) + 1
        raise AuthenticationError("the API key is wrong")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
