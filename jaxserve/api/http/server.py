"""Lists the routes of each HTTP API, and serves them on a port."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial

from aiohttp import web

from jaxserve.api.http.admin import AdminRoutes
from jaxserve.api.http.anthropic.errors import anthropic_error_body
from jaxserve.api.http.anthropic.routes import MessageRoutes
from jaxserve.api.http.connections import listening
from jaxserve.api.http.cors import Cors
from jaxserve.api.http.errors import ErrorFormat, error_response
from jaxserve.api.http.health import health_routes
from jaxserve.api.http.middleware import CommonMiddleware
from jaxserve.api.http.openai.chat import ChatHandler
from jaxserve.api.http.openai.completions import CompletionHandler
from jaxserve.api.http.openai.embeddings import handle_embeddings
from jaxserve.api.http.openai.errors import openai_error_body, responses_error_body
from jaxserve.api.http.openai.fields import OPENAI_FIELD_RULES
from jaxserve.api.http.openai.models import ModelRoutes
from jaxserve.api.http.responses.routes import ResponseRoutes
from jaxserve.api.tls import load_tls
from jaxserve.follower import Follower
from jaxserve.frontend.frontend import Frontend
from jaxserve_client.errors import UnavailableError
from jaxserve_client.wire import MAX_MESSAGE_BYTES


def _openai_routes(frontend: Frontend) -> list[web.RouteDef]:
    models = ModelRoutes(frontend)
    routes = [
        web.post("/v1/completions", partial(CompletionHandler.handle, frontend)),
        web.post("/v1/chat/completions", partial(ChatHandler.handle, frontend)),
        web.post("/v1/embeddings", partial(handle_embeddings, frontend)),
        web.get("/v1/models", models.list_models),
    ]
    # A model's name may hold slashes, so this pattern deals with the trailing one itself.
    one_model = web.get("/v1/models/{name:.*[^/]}{slash:/?}", models.get_model)
    return [*_with_trailing_slashes(routes), one_model]


def _agent_routes(frontend: Frontend) -> list[web.RouteDef]:
    responses = ResponseRoutes(frontend)
    messages = MessageRoutes(frontend)
    routes = [
        web.post("/v1/responses", responses.create),
        web.post("/v1/responses/input_tokens", responses.count_tokens),
        web.post("/v1/responses/compact", responses.refuse),
        web.route("*", "/v1/responses/{id}/{operation}", responses.refuse),
        web.get("/v1/responses/{id}", responses.get),
        web.delete("/v1/responses/{id}", responses.delete),
        web.post("/v1/messages", messages.create),
        web.post("/v1/messages/count_tokens", messages.count_tokens),
    ]
    return _with_trailing_slashes(routes)


def _error_format(path: str) -> ErrorFormat:
    if "/v1/messages" in path:
        return anthropic_error_body
    if "/v1/responses" in path:
        return responses_error_body
    return openai_error_body


def _admin_routes(frontend: Frontend) -> list[web.RouteDef]:
    admin = AdminRoutes(frontend, OPENAI_FIELD_RULES)  # In vLLM, these routes extend the OpenAI API.
    routes = [
        web.post("/tokenize", admin.tokenize),
        web.post("/detokenize", admin.detokenize),
        web.post("/v1/load_lora_adapter", admin.load_lora),
        web.post("/v1/unload_lora_adapter", admin.unload_lora),
        web.get("/version", admin.version),
        web.get("/metrics", admin.metrics),
    ]
    return _with_trailing_slashes(routes)


def _with_trailing_slashes(routes: list[web.RouteDef]) -> list[web.RouteDef]:
    """Adds each route again with a trailing slash. Many clients would not follow a redirect for a POST."""
    with_slash = [web.route(route.method, f"{route.path}/", route.handler) for route in routes]
    return routes + with_slash


def _with_root_path(routes: list[web.RouteDef], root_path: str) -> list[web.RouteDef]:
    """Adds each route again under --root-path. Some proxies strip that prefix, and others pass it on."""
    if not root_path:
        return routes
    prefixed = [web.route(route.method, root_path + route.path, route.handler) for route in routes]
    return routes + prefixed


@contextlib.asynccontextmanager
async def open_http(frontend: Frontend, host: str, port: int) -> AsyncIterator[int]:
    """Serves HTTP until the block is left, and yields the port that was bound."""
    common = CommonMiddleware(frontend, _error_format)
    cors = Cors(frontend.config)
    # CORS comes before the API key, because a browser sends no key with its preflight.
    middlewares = [common.handle_errors, cors.check_origin, common.check_api_key]
    app = web.Application(middlewares=middlewares, client_max_size=MAX_MESSAGE_BYTES)
    app.on_response_prepare.append(cors.add_headers)
    app.on_response_prepare.append(common.add_headers)

    routes = _openai_routes(frontend)
    routes += _agent_routes(frontend)
    routes += _admin_routes(frontend)
    routes += _with_trailing_slashes(health_routes(frontend))
    app.add_routes(_with_root_path(routes, frontend.config.root_path))

    tls = load_tls(frontend.config)
    async with listening(app, host, port, tls, common.refuse_malformed) as listener:
        frontend.on_drain_wait_for(listener.is_answering)
        yield listener.port


@contextlib.asynccontextmanager
async def open_follower_http(follower: Follower, host: str, port: int) -> AsyncIterator[int]:
    """Works like `open_http` for a rank above 0, which answers only the health probes."""

    def refuse(error: Exception) -> web.Response:
        return error_response(error, openai_error_body)

    async def point_to_rank_0(request: web.Request) -> web.Response:
        error = UnavailableError(f"this is rank {follower.config.node_rank}; send requests to rank 0")
        return error_response(error, _error_format(request.path))

    app = web.Application()
    routes = _with_trailing_slashes(health_routes(follower))
    app.add_routes(_with_root_path(routes, follower.config.root_path))
    app.add_routes([web.route("*", "/{route:.*}", point_to_rank_0)])
    async with listening(app, host, port, load_tls(follower.config), refuse) as listener:
        yield listener.port
