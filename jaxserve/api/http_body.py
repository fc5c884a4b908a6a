"""Reads a request's JSON body, and sorts its fields into those that are used, harmless or unsupported."""

import logging
from collections.abc import Collection
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from jaxserve.frontend.threads import off_loop_if_long
from jaxserve_client.checks import invalid
from jaxserve_client.errors import InvalidRequestError

log = logging.getLogger("jaxserve")

Body = dict[str, Any]

MAX_DEPTH = 64

# They change nothing in a reply.
_HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
_HARMLESS |= {"prompt_cache_retention", "prediction", "session_id", "guided_decoding_backend", "include_reasoning"}

# They would change it. Each is accepted when it is empty, or has one of these values.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "truncation_side": ("left",),
    **dict.fromkeys(("functions", "audio", "suffix", "documents", "chat_template", "priority"), ()),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "logits_processors", "logprob_token_ids", "prompt_embeds"), ()),
    **dict.fromkeys(("reasoning_effort", "thinking_token_budget", "repetition_detection", "web_search_options"), ()),
    **dict.fromkeys(("kv_transfer_params", "vllm_xargs", "structural_tag"), ()),
}

_warned_of: set[str] = set()


def size(request: web.Request) -> int:
    """Of a body that has been read, as `off_loop_if_long` counts."""
    return request.content.total_bytes // 32


async def read_body(request: web.Request, used: Collection[str]) -> Body:
    """The fields in `used` that are not null."""
    data = await request.read()
    body = await off_loop_if_long(size(request), partial(_parse, data))
    for name, value in body.items():
        if name in _UNSUPPORTED and value and value not in _UNSUPPORTED[name]:
            raise invalid(name, "is not supported by this server")
        # As in vLLM, a field that nobody knows is no error: clients send what other servers understand.
        if (
            not (name in used or name in _UNSUPPORTED or name in _HARMLESS or name[:64] in _warned_of)
            and len(_warned_of) < 256
        ):
            _warned_of.add(name[:64])
            log.warning("requests have a field that %s does not know, and it is ignored: %r", request.path, name[:64])
    return {name: value for name, value in body.items() if name in used and value is not None}


def _parse(data: bytes) -> Body:
    too_deep = InvalidRequestError(f"the body is nested more than {MAX_DEPTH} levels deep")
    try:
        body = msgspec.json.decode(data)
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise InvalidRequestError("the body must be a JSON object")
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        inside = (value for outer in level for value in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [value for value in inside if isinstance(value, dict | list)]):
            return body
    raise too_deep
