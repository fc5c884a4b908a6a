"""The HTTP door: OpenAI's routes, vLLM's for tokens, and those for probes and dashboards."""

import contextlib
import time
import uuid
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import generate_latest

from jaxserve.api.auth import Keys, load_tls
from jaxserve.api.http.body import Body, read_body, size
from jaxserve.api.http.caller import caller_of
from jaxserve.api.http.connections import listening
from jaxserve.api.http.cors import check_origins
from jaxserve.api.http.health import probe_routes, with_trailing_slashes
from jaxserve.api.http.openai.chat import ChatCompletion
from jaxserve.api.http.openai.completions import Completion
from jaxserve.api.http.openai.errors import error_response
from jaxserve.frontend.frontend import Frontend
from jaxserve.threads import off_loop_if_long
from jaxserve_client import JaxserveError, __version__, checks
from jaxserve_client.keywords import PROMPT_KEYWORDS, PromptOptions, pick
from jaxserve_client.requests import checked_chat
from jaxserve_client.wire import MAX_MESSAGE_BYTES

_NEED_NO_KEY = ("/ready", "/health", "/ping", "/live", "/metrics")


class _Routes:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._keys = Keys(frontend.config.api_key)
        self._created = int(time.time())

    def table(self) -> list[web.RouteDef]:
        routes = [
            web.post("/v1/completions", partial(Completion.answer, self._frontend)),
            web.post("/v1/chat/completions", partial(ChatCompletion.answer, self._frontend)),
            web.get("/v1/models", self.models),
            web.post("/v1/load_lora_adapter", self.load_adapter),
            web.post("/v1/unload_lora_adapter", self.unload_adapter),
            web.post("/tokenize", self.tokenize),
            web.post("/detokenize", self.detokenize),
            web.get("/version", self.version),
            *probe_routes(self._frontend),
            web.get("/metrics", self.metrics),
        ]
        return [*with_trailing_slashes(routes), web.get("/v1/models/{name:.*[^/]}{slash:/?}", self.model)]

    @web.middleware
    async def shape_errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except ConnectionError:
            return web.Response(status=499)  # The client has gone, so nobody reads this.
        except Exception as error:
            if isinstance(error, JaxserveError):
                self._frontend.metrics.on_error(error)
            response = error_response(error)
            call = f"{request.method} {request.path}"
            self._frontend.log_refusal(caller_of(request).request_id, call, str(response.status), error)
            return response

    def refuse_malformed(self, error: Exception) -> web.Response:
        response = error_response(error)
        response.headers["X-Request-Id"] = new_id = uuid.uuid4().hex
        self._frontend.log_refusal(new_id, "malformed HTTP", str(response.status), error)
        return response

    @web.middleware
    async def check_key(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path.removesuffix("/") not in _NEED_NO_KEY:
            caller_of(request).api_key = self._keys.check(request.headers.get("Authorization"))
        return await handler(request)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers["X-Request-Id"] = caller_of(request).request_id
        if self._frontend.state == "draining":  # The client's next request then goes to another server.
            response.headers["Connection"] = "close"
            response.force_close()

    async def models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [*map(self._card, self._frontend.model_info().names)]})

    async def model(self, request: web.Request) -> web.Response:
        self._frontend.check_model(request.match_info["name"])
        return web.json_response(self._card(request.match_info["name"]))

    async def load_adapter(self, request: web.Request) -> web.Response:
        body = await read_body(request, {"lora_name", "lora_path", "load_inplace"})
        name, path = (checks.text(field, body.get(field, "")) for field in ("lora_name", "lora_path"))
        replace = checks.switch("load_inplace", body.get("load_inplace", False))
        await self._frontend.adapters.load(name, path, replace=replace)
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def unload_adapter(self, request: web.Request) -> web.Response:
        name = checks.text("lora_name", (await read_body(request, {"lora_name"})).get("lora_name", ""))
        self._frontend.adapters.unload(name)
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    async def tokenize(self, request: web.Request) -> web.Response:
        body = await self._body(request, "prompt", "messages", "return_token_strs", *PROMPT_KEYWORDS)
        spelt = checks.switch("return_token_strs", body.get("return_token_strs", False))
        chat = (
            await off_loop_if_long(size(request), partial(checked_chat, body["messages"]))
            if "messages" in body
            else None
        )
        tokens = await self._frontend.tokenize(
            chat or checks.text("prompt", body.get("prompt")), pick(PromptOptions, body)
        )
        about = {"count": len(tokens), "max_model_len": self._frontend.model_info().max_model_len, "tokens": tokens}

        def encode() -> bytes:
            texts = [piece.decode(errors="replace") for piece in self._frontend.pieces(tokens)] if spelt else None
            return msgspec.json.encode(about | {"token_strs": texts})

        return web.Response(body=await off_loop_if_long(len(tokens), encode), content_type="application/json")

    async def detokenize(self, request: web.Request) -> web.Response:
        given = (await self._body(request, "tokens")).get("tokens")
        return web.json_response(
            {"prompt": await self._frontend.detokenize(given, skip_special_tokens=False, name="tokens")}
        )

    async def version(self, _: web.Request) -> web.Response:
        return web.json_response({"version": __version__})

    async def metrics(self, _: web.Request) -> web.Response:
        kind = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=generate_latest(self._frontend.metrics.registry), headers=kind)

    async def _body(self, request: web.Request, *fields: str) -> Body:
        body = await read_body(request, {"model", *fields})
        self._frontend.check_model(checks.text("model", body.get("model", "")))
        return body

    def _card(self, name: str) -> dict[str, Any]:
        config, adapter = self._frontend.config, self._frontend.adapters.by_name.get(name)
        about = {"id": name, "object": "model", "created": self._created, "owned_by": "jaxserve"}
        origin = (
            {"root": adapter.path, "parent": config.model_names[0]}
            if adapter
            else {"root": config.model, "parent": None}
        )
        return about | origin | {"max_model_len": self._frontend.model_info().max_model_len}


@contextlib.asynccontextmanager
async def open_http(frontend: Frontend, host: str, port: int) -> AsyncIterator[int]:
    """Listens until the block is left. Gives the port."""
    routes = _Routes(frontend)
    app = web.Application(middlewares=[routes.shape_errors], client_max_size=MAX_MESSAGE_BYTES)
    check_origins(app, frontend.config)
    app.middlewares.append(routes.check_key)  # After CORS, since a browser sends no key with its preflight.
    app.on_response_prepare.append(routes.add_headers)
    app.add_routes(routes.table())
    async with listening(app, host, port, load_tls(frontend.config), routes.refuse_malformed) as listener:
        frontend.on_drain_wait_for(listener.is_answering)
        yield listener.port
