"""Answers a request of a batch job with the code of its HTTP route."""

import random
import uuid
from functools import partial

import msgspec
from aiohttp import web

from jaxserve.api.http.caller import Caller
from jaxserve.api.http.errors import describe_error
from jaxserve.api.http.openai.chat import ChatHandler
from jaxserve.api.http.openai.completions import CompletionHandler
from jaxserve.api.http.openai.embeddings import answer_embeddings
from jaxserve.api.http.openai.errors import openai_error_body, responses_error_body
from jaxserve.api.http.responses.routes import ResponseRoutes
from jaxserve.batch.lines import BatchRequest, BatchResponse, BatchResult
from jaxserve.frontend.frontend import Frontend
from jaxserve.frontend.reporting.request_record import RequestRecord
from jaxserve_client.errors import UnavailableError
from jaxserve_client.wire import MAX_MESSAGE_BYTES


class BatchRoutes:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        responses = ResponseRoutes(frontend, stores_responses=False)  # No line can know the id of another's response.
        self._routes = {
            "/v1/chat/completions": (partial(ChatHandler.answer, frontend), openai_error_body),
            "/v1/completions": (partial(CompletionHandler.answer, frontend), openai_error_body),
            "/v1/embeddings": (partial(answer_embeddings, frontend), openai_error_body),
            "/v1/responses": (partial(responses.answer), responses_error_body),
        }

    async def answer(self, request: BatchRequest, result_id: str) -> BatchResult:
        """Raises UnavailableError, which says nothing about the request. Any other error is its result."""
        route, error_format = self._routes[request.url]
        record = RequestRecord(uuid.uuid4().hex, f"POST {request.url}", is_inference=True)
        caller = Caller(record, id_is_from_header=False, seeds=self._seeds(request))
        error_fields = None
        with self._frontend.reporter.reporting(record):
            try:
                if len(request.body) > MAX_MESSAGE_BYTES:
                    raise web.HTTPRequestEntityTooLarge(MAX_MESSAGE_BYTES, len(request.body))
                body = await route(request.url, request.body, caller)
                status = 200
            except UnavailableError:
                raise
            except Exception as error:
                record.error = error
                info = describe_error(error)
                status = info.status
                error_body = error_format(info)
                body = msgspec.json.encode(error_body)
                error_fields = {"code": error_body["error"]["type"], "message": info.message}
            record.status = str(status)
        response = BatchResponse(status, caller.request_id, msgspec.Raw(body))
        return BatchResult(result_id, request.custom_id, response, error_fields)

    def _seeds(self, request: BatchRequest) -> random.Random | None:
        """With --seed, a line samples the same tokens wherever it stands, and in whichever run it is reached."""
        seed = self._frontend.config.seed
        if seed is None:
            return None
        return random.Random(f"{seed} {request.custom_id}")
