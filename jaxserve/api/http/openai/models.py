"""Serves GET /v1/models and GET /v1/models/NAME."""

import time

from aiohttp import web

from jaxserve.api.http.body import JsonObject
from jaxserve.frontend.frontend import Frontend


class ModelRoutes:
    """Describes each served name and each LoRA adapter as a model."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._created = int(time.time())

    async def list_models(self, _: web.Request) -> web.Response:
        cards = [self._model_card(name) for name in self._frontend.model_info().names]
        return web.json_response({"object": "list", "data": cards})

    async def get_model(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        self._frontend.check_model(name)
        return web.json_response(self._model_card(name))

    def _model_card(self, name: str) -> JsonObject:
        config = self._frontend.config
        lora = self._frontend.adapters.by_name.get(name)
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "jaxserve",
            "root": lora.path if lora else config.model,
            "parent": config.model_names[0] if lora else None,
            "max_model_len": self._frontend.model_info().max_model_len,
        }
