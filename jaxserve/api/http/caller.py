"""Keeps the record and the API key of the HTTP request that is being handled."""

import random
import uuid
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from jaxserve.frontend.reporting.request_record import RequestRecord
from jaxserve_client import checks
from jaxserve_client.errors import InvalidRequestError

_INFERENCE_PATH_ENDS = ("/completions", "/v1/embeddings", "/v1/responses", "/v1/messages")


@dataclass
class Caller:
    """What the middleware and the handler of one request both need to know about it."""

    record: RequestRecord
    id_is_from_header: bool
    api_key: int = 0  # The key's number, from `ApiKeys.check`.
    seeds: random.Random | None = None  # A line of a batch job has its own, so that the lines' order changes nothing.

    @property
    def request_id(self) -> str:
        return self.record.request_id

    def take_id_from(self, body: Mapping[str, Any]) -> None:
        """The body's `request_id` names the request, unless the header has."""
        if "request_id" in body and not self.id_is_from_header:
            self.record.request_id = checks.identifier("request_id", body["request_id"])


_CALLER: ContextVar[Caller] = ContextVar("caller")  # aiohttp handles each request in its own task.


def caller_of(request: web.Request) -> Caller:
    """Returns the request's `Caller`, and creates it on first use."""
    if caller := _CALLER.get(None):
        return caller
    try:
        request_id = checks.identifier("X-Request-Id", request.headers.get("X-Request-Id"))
        id_is_from_header = True
    except InvalidRequestError:  # A proxy may have set the header, so a bad one does not fail the request.
        request_id = uuid.uuid4().hex
        id_is_from_header = False
    is_inference = request.method == "POST" and request.path.removesuffix("/").endswith(_INFERENCE_PATH_ENDS)
    record = RequestRecord(request_id, f"{request.method} {request.path}", request.headers, is_inference)
    caller = Caller(record, id_is_from_header)
    _CALLER.set(caller)
    return caller
