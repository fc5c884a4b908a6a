"""Says which fields of chat completions the Responses and Messages APIs also take, and refuses the others."""

from collections.abc import Collection, Mapping

from jaxserve.api.http.body import FieldRules, JsonObject
from jaxserve.api.http.openai.fields import refuse_missing_features
from jaxserve_client.checks import invalid
from jaxserve_client.keywords import SAMPLING_KEYWORDS
from jaxserve_client.requests import REQUEST_KEYWORDS

# A reply in these APIs is one choice, with no logprobs.
_CHAT_ONLY_KEYWORDS = ("n", "best_of", "logprobs", "prompt_logprobs", "logprob_token_ids")
# Both APIs take these as chat completions do. Most of them are vLLM's extensions.
SHARED_KEYWORDS = (
    *(name for name in SAMPLING_KEYWORDS if name not in _CHAT_ONLY_KEYWORDS),
    "model",
    "chat_template_kwargs",
    "split_special_tokens",
    "structured_outputs",
)

# Each of these changes the reply in one of the three APIs, so another may not ignore it.
_FIELDS_OF_OTHER_APIS = (
    *(name for name in REQUEST_KEYWORDS if name != "request_id"),
    *("messages", "input", "system", "instructions", "stop_sequences", "max_completion_tokens", "max_output_tokens"),
    *("top_logprobs", "previous_response_id", "reasoning", "thinking", "text", "output_config"),
)


def field_rules(harmless: Collection[str], refused: Mapping[str, str], own_names: Mapping[str, str]) -> FieldRules:
    """Returns one API's rules.

    `refused` gives the reason for each of its own fields that is refused. `own_names` has its names for others' fields.
    """

    def refuse_unsupported(body: JsonObject, route_fields: Collection[str]) -> None:
        refuse_missing_features(body)
        for name, problem in refused.items():
            if body.get(name):
                raise invalid(name, problem)
        for name in _FIELDS_OF_OTHER_APIS:
            if name not in route_fields and not _is_default(name, body.get(name)):
                hint = f"; did you mean {own_names[name]}?" if name in own_names else ""
                raise invalid(name, f"is not a field of this API{hint}")

    return FieldRules(refuse_unsupported, frozenset([*harmless, *refused, *_FIELDS_OF_OTHER_APIS]))


def _is_default(name: str, value: object) -> bool:
    if name in ("parallel_tool_calls", "add_generation_prompt"):
        return value in (None, True)
    return not value or (name in ("n", "best_of") and value == 1)
