"""Serves POST /v1/responses and its count of tokens, and GET and DELETE for a response that is stored."""

import asyncio
from functools import partial

import msgspec
from aiohttp import web

from jaxserve.api.http.body import JsonObject, json_response, parse_body, read_body, read_flag, refuse_streaming
from jaxserve.api.http.caller import Caller, caller_of
from jaxserve.api.http.errors import NotFoundError, describe_error
from jaxserve.api.http.responses import store
from jaxserve.api.http.responses.events import ResponseEncoder
from jaxserve.api.http.responses.items import read_items
from jaxserve.api.http.responses.request import FIELD_RULES, FIELDS, translate_request
from jaxserve.api.http.responses.store import ItemFinder, ResponseStore, StoredResponse
from jaxserve.api.http.responses.tools import ResponseTools
from jaxserve.api.http.sse import disconnector, finished_stream, stream_events
from jaxserve.frontend.frontend import Frontend
from jaxserve_client import checks
from jaxserve_client.errors import InvalidRequestError
from jaxserve_client.replies import join
from jaxserve_client.requests import CheckedRequest, Message


class ResponseRoutes:
    """The handlers of those routes. Each API key has a store of its own, so none can read or evict another's."""

    def __init__(self, frontend: Frontend, *, stores_responses: bool = True) -> None:
        self._frontend = frontend
        num_keys = len(frontend.config.api_key)
        key_numbers = range(1, num_keys + 1) if num_keys else [0]
        max_bytes = store.MAX_BYTES if stores_responses else 0
        self._stores = {number: ResponseStore(max_bytes // len(key_numbers)) for number in key_numbers}

    async def create(self, http_request: web.Request) -> web.StreamResponse:
        body, request, encoder = await self._read_request(http_request)
        caller = caller_of(http_request)
        if not read_flag(body, "stream"):
            return json_response(await self._whole_response(request, encoder, caller))
        disconnect = disconnector(http_request)
        try:
            async with self._frontend.generate(request, caller.record, disconnect, api_key=caller.api_key) as stream:
                return await stream_events(http_request, stream, encoder)
        except InvalidRequestError as error:
            if not error.context_exceeded:
                raise
            # Codex shortens its history only when it gets this error as an event.
            caller.record.error = error
            return finished_stream([*encoder.opening_events(), encoder.error_events(describe_error(error))])

    async def answer(self, path: str, data: bytes, caller: Caller) -> bytes:
        """Works like `create` for a line of a batch job, and returns the reply's body."""
        body = await parse_body(data, path, FIELDS, FIELD_RULES)
        refuse_streaming(body)
        request, encoder = await self._make_request(body, caller)
        return msgspec.json.encode(await self._whole_response(request, encoder, caller))

    async def get(self, http_request: web.Request) -> web.Response:
        if http_request.query.get("stream") == "true":
            raise checks.invalid("stream", "is not supported for a stored response")
        responses = self._stores[caller_of(http_request).api_key]
        stored = _find(responses, http_request.match_info["id"], None)
        return web.Response(body=stored.body, content_type="application/json")

    async def delete(self, http_request: web.Request) -> web.Response:
        responses = self._stores[caller_of(http_request).api_key]
        response_id = http_request.match_info["id"]
        _find(responses, response_id, None)
        responses.remove(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def count_tokens(self, http_request: web.Request) -> web.Response:
        _, request, _ = await self._read_request(http_request)
        num_tokens = await self._frontend.count_tokens(request)
        return json_response({"object": "response.input_tokens", "input_tokens": num_tokens})

    async def refuse(self, _: web.Request) -> web.Response:
        """Answers the API's other routes."""
        raise NotFoundError("this server does not compact or cancel a response, or list its input items")

    async def _whole_response(self, request: CheckedRequest, encoder: ResponseEncoder, caller: Caller) -> JsonObject:
        async with self._frontend.generate(
            request, caller.record, api_key=caller.api_key, seeds=caller.seeds
        ) as stream:
            reply = join([chunk async for chunk in stream])
            encoder.chunk_events(reply.choices[0])
            return encoder.finish()

    async def _read_request(self, http_request: web.Request) -> tuple[JsonObject, CheckedRequest, ResponseEncoder]:
        body = await read_body(http_request, FIELDS, FIELD_RULES)
        request, encoder = await self._make_request(body, caller_of(http_request))
        return body, request, encoder

    async def _make_request(self, body: JsonObject, caller: Caller) -> tuple[CheckedRequest, ResponseEncoder]:
        responses = self._stores[caller.api_key]
        previous = None
        if "previous_response_id" in body:
            previous_id = checks.text("previous_response_id", body["previous_response_id"])
            previous = _find(responses, previous_id, "previous_response_id")
        # Even a small body can refer to much that is stored.
        return await asyncio.to_thread(self._translate, body, previous, responses, caller.request_id)

    def _translate(
        self, body: JsonObject, previous: StoredResponse | None, responses: ResponseStore, request_id: str
    ) -> tuple[CheckedRequest, ResponseEncoder]:
        conversation = previous.conversation() if previous else []
        conversation += read_items(body.get("input", ()), ItemFinder(responses).find)
        tools = ResponseTools(body.get("tools", ()))
        request = translate_request(body, conversation, tools, request_id)

        is_stored = checks.boolean("store", body.get("store", True))
        on_done = partial(_store, responses if is_stored else None, conversation)
        model = request.model or self._frontend.config.model_names[0]
        return request, ResponseEncoder(body, model, tools, on_done)


def _find(responses: ResponseStore, response_id: str, param: str | None) -> StoredResponse:
    stored = responses.get(response_id)
    if stored is None:
        why = "this server keeps only its own most recent ones, for the API key that made them; send the whole history"
        raise NotFoundError(f"the response {response_id[:100]!r} is not stored: {why}", param)
    return stored


def _store(responses: ResponseStore | None, conversation: list[Message], response: JsonObject) -> None:
    if responses is not None:
        reply = read_items(response["output"], lambda _: None)
        responses.add(response["id"], msgspec.json.encode(response), conversation + reply)
