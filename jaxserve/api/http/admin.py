"""Serves vLLM's routes that generate nothing: tokenization, loading LoRA adapters, the version and the metrics."""

import msgspec
from aiohttp import web
from prometheus_client import generate_latest

from jaxserve.api.http.body import FieldRules, JsonObject, body_cost, read_body
from jaxserve.frontend.frontend import Frontend
from jaxserve.threads import off_loop_if_long
from jaxserve_client import __version__, checks
from jaxserve_client.keywords import PROMPT_KEYWORDS, PromptOptions, from_keywords
from jaxserve_client.requests import CheckedPrompt, checked_chat

_PROMETHEUS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class AdminRoutes:
    """The handlers of those routes. They treat fields that they do not use by `field_rules`."""

    def __init__(self, frontend: Frontend, field_rules: FieldRules) -> None:
        self._frontend = frontend
        self._field_rules = field_rules

    async def tokenize(self, request: web.Request) -> web.Response:
        fields = {"model", "prompt", "messages", "return_token_strs", *PROMPT_KEYWORDS}
        body = await read_body(request, fields, self._field_rules)
        self._check_model(body)
        return_token_strs = checks.boolean("return_token_strs", body.get("return_token_strs", False))
        prompt: CheckedPrompt
        if "messages" in body:
            prompt = await off_loop_if_long(body_cost(request), checked_chat, body["messages"])
        else:
            prompt = checks.text("prompt", body.get("prompt"))
        tokens = await self._frontend.tokenize(prompt, from_keywords(PromptOptions, body))
        max_model_len = self._frontend.model_info().max_model_len

        def encode() -> bytes:
            token_strs = None
            if return_token_strs:
                token_strs = [piece.decode(errors="replace") for piece in self._frontend.pieces(tokens)]
            reply = {"count": len(tokens), "max_model_len": max_model_len, "tokens": tokens, "token_strs": token_strs}
            return msgspec.json.encode(reply)

        encoded = await off_loop_if_long(len(tokens), encode)
        return web.Response(body=encoded, content_type="application/json")

    async def detokenize(self, request: web.Request) -> web.Response:
        body = await read_body(request, {"model", "tokens"}, self._field_rules)
        self._check_model(body)
        text = await self._frontend.detokenize(body.get("tokens"), skip_special_tokens=False, name="tokens")
        return web.json_response({"prompt": text})

    async def load_lora(self, request: web.Request) -> web.Response:
        body = await read_body(request, {"lora_name", "lora_path", "load_inplace"}, self._field_rules)
        name = checks.text("lora_name", body.get("lora_name", ""))
        path = checks.text("lora_path", body.get("lora_path", ""))
        replace = checks.boolean("load_inplace", body.get("load_inplace", False))
        await self._frontend.adapters.load(name, path, replace=replace)
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def unload_lora(self, request: web.Request) -> web.Response:
        body = await read_body(request, {"lora_name"}, self._field_rules)
        name = checks.text("lora_name", body.get("lora_name", ""))
        self._frontend.adapters.unload(name)
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    async def version(self, _: web.Request) -> web.Response:
        return web.json_response({"version": __version__})

    async def metrics(self, _: web.Request) -> web.Response:
        body = generate_latest(self._frontend.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": _PROMETHEUS_CONTENT_TYPE})

    def _check_model(self, body: JsonObject) -> None:
        name = checks.text("model", body.get("model", ""))
        self._frontend.check_model(name)
