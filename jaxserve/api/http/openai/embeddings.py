"""Serves POST /v1/embeddings."""

import base64
import time
from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np
from aiohttp import web

from jaxserve.api.http.body import FieldRules, JsonObject, body_cost, data_cost, parse_body, read_body
from jaxserve.api.http.caller import Caller, caller_of
from jaxserve.api.http.openai.fields import refuse_missing_features
from jaxserve.frontend.frontend import Frontend
from jaxserve.frontend.outputs.embeddings import Embeddings
from jaxserve.threads import off_loop_if_long
from jaxserve_client import checks
from jaxserve_client.embeddings import EMBEDDING_KEYWORDS, checked_embedding_request

_FIELDS = ("input", "encoding_format", "use_activation", *EMBEDDING_KEYWORDS)

# These are vLLM's. Each is accepted only if it is empty, or has one of the listed values.
_UNSUPPORTED: dict[str, list[Any]] = {
    "embed_dtype": ["float32"],
    "endianness": ["native", "little"],
    "truncation_side": ["right"],
}


async def handle_embeddings(frontend: Frontend, http_request: web.Request) -> web.Response:
    body = await read_body(http_request, _FIELDS, _FIELD_RULES)
    reply = await _embed(frontend, body, body_cost(http_request), caller_of(http_request))
    return web.Response(body=reply, content_type="application/json")


async def answer_embeddings(frontend: Frontend, path: str, data: bytes, caller: Caller) -> bytes:
    """Works like `handle_embeddings` for a line of a batch job, and returns the reply's body."""
    body = await parse_body(data, path, _FIELDS, _FIELD_RULES)
    return await _embed(frontend, body, data_cost(data), caller)


async def _embed(frontend: Frontend, body: JsonObject, cost: int, caller: Caller) -> bytes:
    caller.take_id_from(body)
    encoding_format = checks.one_of("float", "base64")("encoding_format", body.get("encoding_format", "float"))
    keywords = {name: body.get(name) for name in EMBEDDING_KEYWORDS}
    keywords["request_id"] = caller.request_id
    if "use_activation" in body:
        keywords["normalize"] = checks.boolean("use_activation", body["use_activation"])
    request = await off_loop_if_long(cost, checked_embedding_request, body.get("input"), keywords)

    embeddings = await frontend.embed(request, caller.record, caller.api_key)
    header = {
        "id": f"embd-{caller.request_id}",
        "object": "list",
        "created": int(time.time()),
        "model": request.model or frontend.config.model_names[0],
    }
    reply_cost = embeddings.vectors.size // 32
    return await off_loop_if_long(reply_cost, _encode_reply, header, embeddings, encoding_format)


def _encode_reply(header: JsonObject, embeddings: Embeddings, encoding_format: str) -> bytes:
    data = []
    for index, vector in enumerate(embeddings.vectors):
        entry = {"index": index, "object": "embedding", "embedding": _encode_vector(vector, encoding_format)}
        data.append(msgspec.Raw(msgspec.json.encode(entry)))  # One at a time, so that other threads get the GIL.
    usage = {
        "prompt_tokens": embeddings.usage.prompt_tokens,
        "total_tokens": embeddings.usage.prompt_tokens,
        "prompt_tokens_details": {"cached_tokens": embeddings.usage.cached_tokens},
    }
    return msgspec.json.encode(header | {"data": data, "usage": usage})


def _encode_vector(vector: np.ndarray, encoding_format: str) -> str | list[float]:
    if encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()


def _refuse_unsupported(body: JsonObject, route_fields: Collection[str]) -> None:
    if body.get("messages"):
        raise checks.invalid("messages", "is not supported by this server; send the text as input")
    refuse_missing_features(body, _UNSUPPORTED)


_FIELD_RULES = FieldRules(
    refuse_unsupported=_refuse_unsupported,
    known_fields=frozenset(["user", "messages", *_UNSUPPORTED]),
)
