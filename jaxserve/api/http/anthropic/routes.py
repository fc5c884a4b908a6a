"""Serves POST /v1/messages and POST /v1/messages/count_tokens."""

from aiohttp import web

from jaxserve.api.http.anthropic.events import MessageEncoder
from jaxserve.api.http.anthropic.request import FIELD_RULES, FIELDS, translate_request
from jaxserve.api.http.body import JsonObject, body_cost, json_response, read_body, read_flag
from jaxserve.api.http.caller import caller_of
from jaxserve.api.http.sse import disconnector, stream_events
from jaxserve.frontend.frontend import Frontend
from jaxserve.threads import off_loop_if_long
from jaxserve_client.replies import join
from jaxserve_client.requests import CheckedRequest


class MessageRoutes:
    """The handlers of those routes."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    async def create(self, http_request: web.Request) -> web.StreamResponse:
        body, request = await _read_request(http_request)
        is_streaming = read_flag(body, "stream")
        disconnect = disconnector(http_request) if is_streaming else None
        caller = caller_of(http_request)
        async with self._frontend.generate(request, caller.record, disconnect, api_key=caller.api_key) as stream:
            encoder = MessageEncoder(stream, request.model or self._frontend.config.model_names[0])
            if is_streaming:
                return await stream_events(http_request, stream, encoder)
            reply = join([chunk async for chunk in stream])
            encoder.chunk_events(reply.choices[0])
            return json_response(encoder.message())

    async def count_tokens(self, http_request: web.Request) -> web.Response:
        _, request = await _read_request(http_request)
        return json_response({"input_tokens": await self._frontend.count_tokens(request)})


async def _read_request(http_request: web.Request) -> tuple[JsonObject, CheckedRequest]:
    body = await read_body(http_request, FIELDS, FIELD_RULES)
    request_id = caller_of(http_request).request_id
    request = await off_loop_if_long(body_cost(http_request), translate_request, body, request_id)
    return body, request
