"""Lists the fields of the OpenAI API and its vLLM extensions that this server ignores, and those that it refuses."""

from collections.abc import Collection, Mapping
from typing import Any

from jaxserve.api.http.body import FieldRules, JsonObject
from jaxserve_client.checks import invalid

# These change nothing in a reply, so they are ignored.
_HARMLESS = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
    "session_id",
    "guided_decoding_backend",
    # Other APIs have these three. They are listed so that they are not taken for misspellings.
    "mode",
    "models",
    "speed",
)

# These would change the reply. Each is accepted only if it is empty, or has one of the listed values.
_UNSUPPORTED: dict[str, list[Any]] = {
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "truncation_side": ["left"],
    "functions": [],
    "audio": [],
    "suffix": [],
    "documents": [],
    "chat_template": [],
    "logits_processors": [],
    "prompt_embeds": [],
    "repetition_detection": [],
    "web_search_options": [],
    "kv_transfer_params": [],
    "vllm_xargs": [],
    "structural_tag": [],
}

# Other APIs take a system prompt in these. Ignoring one would silently change the reply.
_SYSTEM_PROMPT_FIELDS = ("system", "system_prompt", "instructions")

# These are other APIs' names for fields of this one. Ignoring one that comes alone would leave the reply unbounded.
_FOREIGN_NAMES = {"max_new_tokens": "max_tokens", "max_output_tokens": "max_tokens", "stop_sequences": "stop"}


def refuse_missing_features(body: JsonObject, unsupported: Mapping[str, list[Any]] = _UNSUPPORTED) -> None:
    for name, accepted_values in unsupported.items():
        if body.get(name) and body[name] not in accepted_values:
            raise invalid(name, "is not supported by this server")


def _refuse_unsupported(body: JsonObject, route_fields: Collection[str]) -> None:
    refuse_missing_features(body)
    for name in _SYSTEM_PROMPT_FIELDS:
        if body.get(name):
            raise invalid(name, 'is not a field of this API; send it in a chat, as a message with the role "system"')
    for foreign_name, name in _FOREIGN_NAMES.items():
        if body.get(foreign_name) and name in route_fields and not _has_field(body, name):
            raise invalid(foreign_name, f"is not a field of this API; did you mean {name}?")


def _has_field(body: JsonObject, name: str) -> bool:
    if name == "max_tokens" and "max_completion_tokens" in body:
        return True
    return name in body


OPENAI_FIELD_RULES = FieldRules(
    refuse_unsupported=_refuse_unsupported,
    known_fields=frozenset([*_HARMLESS, *_UNSUPPORTED, *_SYSTEM_PROMPT_FIELDS]),
)
