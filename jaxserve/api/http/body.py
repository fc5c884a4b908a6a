"""Reads a request's JSON body, and sorts its fields into those that are used, harmless or unsupported."""

import difflib
import logging
import re
from collections.abc import Collection
from functools import lru_cache, partial
from typing import Any

import msgspec
from aiohttp import web

from jaxserve.threads import off_loop_if_long
from jaxserve_client.checks import invalid
from jaxserve_client.errors import InvalidRequestError

log = logging.getLogger("jaxserve")

Body = dict[str, Any]

MAX_DEPTH = 64
_MAX_UNKNOWN_FIELDS = 256  # That are compared with the known ones, and that the log names.

# They change nothing in a reply.
_HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
_HARMLESS |= {"prompt_cache_retention", "prediction", "session_id", "guided_decoding_backend", "include_reasoning"}
_HARMLESS |= {"mode", "models", "speed"}  # Other APIs have these, and they are no misspellings.

# Other APIs take instructions in these. To ignore one would change the reply without a word.
_INSTRUCTIONS = ("system", "system_prompt", "instructions")

# Other APIs' names for our fields. One that comes without ours would leave a reply unbounded.
_OTHER_NAMES = {"max_new_tokens": "max_tokens", "max_output_tokens": "max_tokens", "stop_sequences": "stop"}

# They would change the reply. Each is accepted when it is empty, or has one of these values.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "truncation_side": ("left",),
    **dict.fromkeys(("functions", "audio", "suffix", "documents", "chat_template", "priority"), ()),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "logits_processors", "logprob_token_ids", "prompt_embeds"), ()),
    **dict.fromkeys(("thinking_token_budget", "repetition_detection", "web_search_options"), ()),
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
    unknown = await off_loop_if_long(50 * len(body), partial(_check_names, body, used))
    for name in unknown:  # As in vLLM, these are no error: clients send what other servers understand.
        if name[:64] not in _warned_of and len(_warned_of) < _MAX_UNKNOWN_FIELDS:
            _warned_of.add(name[:64])
            log.warning("requests have a field that %s does not know, and it is ignored: %r", request.path, name[:64])
    return {name: body[name] for name in used if body.get(name) is not None}


def _check_names(body: Body, used: Collection[str]) -> list[str]:
    """Refuses a field that asks for something and would be ignored. Returns the names that nobody knows."""
    for name, accepted in _UNSUPPORTED.items():
        if body.get(name) and body[name] not in accepted:
            raise invalid(name, "is not supported by this server")
    for name in _INSTRUCTIONS:
        if body.get(name):
            raise invalid(name, 'is not a field of this API; send it in a chat, as a message with the role "system"')
    for name, ours in _OTHER_NAMES.items():
        has_ours = ours in body or (ours == "max_tokens" and "max_completion_tokens" in body)
        if body.get(name) and ours in used and not has_ours:
            raise invalid(name, f"is not a field of this API; did you mean {ours}?")
    known = {*used, *_UNSUPPORTED, *_HARMLESS, *_INSTRUCTIONS}
    unknown = [name for name in body if name not in known][:_MAX_UNKNOWN_FIELDS]
    for name in unknown:
        if body[name] is not None and (meant := _likely_meant(name[:64], frozenset(used))):
            raise invalid(name[:64], f"is not a field of this API; did you mean {meant}?")
    return unknown


@lru_cache(maxsize=1024)
def _likely_meant(name: str, used: frozenset[str]) -> str | None:
    """Returns the field that differs from this name by a slip, or only in case and separators."""
    fields = {_letters(field): field for field in sorted(used)}
    letters = _letters(name)
    close = difflib.get_close_matches(letters, fields, n=1, cutoff=0.88)
    swapped = [each for each in fields if sorted(each) == sorted(letters)]
    return next((fields[each] for each in close + swapped), None)


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()


def _parse(data: bytes) -> Body:
    too_deep = InvalidRequestError(f"the body is nested more than {MAX_DEPTH} levels deep")
    try:
        body = msgspec.json.decode(data.decode("utf-8-sig"))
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
