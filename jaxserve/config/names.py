"""Finds the setting, or the flag of vLLM's, that a user means by a flag, a keyword or a key in a file."""

import difflib

from jaxserve.config import parsers, vllm_flags
from jaxserve.config.settings import JSON_SETTINGS, SETTINGS

KNOWN_NAMES = (*SETTINGS, *vllm_flags.ALL)

_SWITCHES = vllm_flags.SWITCHES | {name for name in SETTINGS if SETTINGS[name].metadata["parse"] is parsers.switch}
_OPPOSITES = {"enable": "disable", "disable": "enable"}


def setting_name(key: str) -> str:
    """Returns the name that a key spells: `--max-model-len` gives `max_model_len`."""
    name = key.lstrip("-").replace("-", "_")
    return vllm_flags.ALIASES.get(name, name)


def find_switch(name: str) -> tuple[str, bool] | None:
    """Returns the switch that `name` sets, and whether it turns it on. It returns None if `name` is no switch.

    As in vLLM, `no_enable_lora` and `disable_lora` both turn `enable_lora` off.
    """
    is_on = not name.startswith("no_")
    name = name.removeprefix("no_")
    if name in _SWITCHES:
        return name, is_on
    verb, _, subject = name.partition("_")
    opposite = f"{_OPPOSITES.get(verb)}_{subject}"
    if opposite in _SWITCHES:
        return opposite, not is_on
    return None


def similar_name(name: str) -> str | None:
    """Returns the known name that a misspelt one is nearest to."""
    similar = difflib.get_close_matches(name.lower(), KNOWN_NAMES, n=1, cutoff=0.75)
    return similar[0] if similar else None


def takes_object(name: str) -> bool:
    """Returns whether the value may be a JSON object, and so may be given as dotted keys or as a mapping in YAML."""
    return name in JSON_SETTINGS or (name in vllm_flags.ALL and name not in vllm_flags.SWITCHES)
