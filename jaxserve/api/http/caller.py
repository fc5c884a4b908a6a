"""Keeps the request id and the API key of the HTTP request that is being handled."""

import uuid
from contextvars import ContextVar
from dataclasses import dataclass

from aiohttp import web

from jaxserve_client import checks
from jaxserve_client.errors import InvalidRequestError


@dataclass
class Caller:
    """What the middleware and the handler of one request both need to know about it."""

    request_id: str
    id_is_from_header: bool
    api_key: int = 0  # The key's number, from `ApiKeys.check`.


_CALLER: ContextVar[Caller] = ContextVar("caller")  # aiohttp handles each request in its own task.


def caller_of(request: web.Request) -> Caller:
    """Returns the request's `Caller`, and creates it on first use."""
    if caller := _CALLER.get(None):
        return caller
    try:
        request_id = checks.identifier("X-Request-Id", request.headers.get("X-Request-Id"))
        caller = Caller(request_id, id_is_from_header=True)
    except InvalidRequestError:  # A proxy may have set the header, so a bad one does not fail the request.
        caller = Caller(uuid.uuid4().hex, id_is_from_header=False)
    _CALLER.set(caller)
    return caller
