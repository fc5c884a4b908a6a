"""Keeps what is known of an HTTP request's caller."""

import contextlib
import uuid
from contextvars import ContextVar
from dataclasses import dataclass

from aiohttp import web

from jaxserve_client import checks
from jaxserve_client.errors import InvalidRequestError


@dataclass
class Caller:
    request_id: str
    id_is_from_header: bool
    api_key: int = 0  # The key's number.


_CALLER: ContextVar[Caller] = ContextVar("caller")  # aiohttp answers each request in a task of its own.


def caller_of(request: web.Request) -> Caller:
    if caller := _CALLER.get(None):
        return caller
    caller = Caller(uuid.uuid4().hex, id_is_from_header=False)
    with contextlib.suppress(InvalidRequestError):  # A proxy may have set the header, so a bad one fails nothing.
        given = checks.identifier("X-Request-Id", request.headers.get("X-Request-Id"))
        caller = Caller(given, id_is_from_header=True)
    _CALLER.set(caller)
    return caller
