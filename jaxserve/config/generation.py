"""The sampling defaults of generation_config.json, and the parser of `--override-generation-config`."""

import logging
from typing import Annotated

import msgspec

from jaxserve.config import parsers
from jaxserve.config.parsers import BadValue

log = logging.getLogger("jaxserve")

Penalty = Annotated[float, msgspec.Meta(ge=-2, le=2)]


class GenerationConfig(msgspec.Struct):
    """The default sampling parameters that the model's makers recommend."""

    eos_token_id: int | list[int] | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_k: int | None = None
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    max_new_tokens: Annotated[int, msgspec.Meta(gt=0)] | None = None
    suppress_tokens: list[Annotated[int, msgspec.Meta(ge=0)]] | None = None

    @property
    def eos_ids(self) -> list[int]:
        if isinstance(self.eos_token_id, int):
            return [self.eos_token_id]
        return self.eos_token_id or []


def parse_overrides(value: object) -> str:
    """Returns the overrides as JSON. vLLM passes over keys that it does not know, so here they get only a warning."""
    overrides = parsers.json_object(value)
    if overrides.get("skip_special_tokens") is False:
        raise BadValue("skip_special_tokens in each request, since it has no default to change")
    try:
        msgspec.convert(overrides, GenerationConfig)
    except msgspec.ValidationError as error:
        raise BadValue(f"a value that a request could have ({error})") from None
    known_keys = GenerationConfig.__struct_fields__
    for key in overrides:
        if key not in known_keys:
            log.warning("%s in --override-generation-config is ignored: the keys are %s", key, ", ".join(known_keys))
    return parsers.json_text(overrides)
