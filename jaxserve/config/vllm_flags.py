"""vLLM's flags that are not settings here: ignored if they would change nothing, and otherwise refused.

vllm_flags.toml lists them, each with its reason or its fix.
"""

import logging
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from jaxserve.errors import StartupError

log = logging.getLogger("jaxserve")


class RefusedFlag(NamedTuple):
    """A flag for something that jaxserve does not do."""

    fix: str
    accepted_values: tuple[str, ...]  # These ask for something that jaxserve does.


def _names(group: dict[str, Any]) -> list[str]:
    return [*group.get("switches", ()), *group.get("options", ()), *group.get("lists", ())]


_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
_GROUPS = _TABLE["ignored"] + _TABLE["refused"]
_SWITCH_OFF = ("false", "no", "off", "0")

IGNORED: dict[str, str] = {name: group["reason"] for group in _TABLE["ignored"] for name in _names(group)}
REFUSED = {
    name: RefusedFlag(group["fix"], tuple(group.get("accepted_values", ())))
    for group in _TABLE["refused"]
    for name in _names(group)
}
ALL = [*IGNORED, *REFUSED]
SWITCHES = {name for group in _GROUPS for name in group.get("switches", ())}
LISTS = {name for group in _GROUPS for name in group.get("lists", ())}

SHORT_FLAGS = {
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dc": "diffusion_config",
    "-dcp": "decode_context_parallel_size",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-O": "optimization_level",
    "-pcp": "prefill_context_parallel_size",
}
ALIASES = {"device_memory_utilization": "gpu_memory_utilization"}

# With these values, two flags are other ways to give --runner.
RUNNERS = {
    ("task", "generate"): "generate",
    ("task", "embed"): "pooling",
    ("task", "embedding"): "pooling",
    ("convert", "embed"): "pooling",
}


def ignore_or_refuse(name: str, value: object, display_name: str) -> None:
    """Logs why the flag is ignored, or raises `StartupError`. It never shows the value, which may be a key."""
    if value is None:
        return
    if name in IGNORED:
        log.info("%s has nothing to do here: %s", display_name, IGNORED[name])
        return

    refused = REFUSED[name]
    accepted_values = _SWITCH_OFF if name in SWITCHES else refused.accepted_values
    if str(value).lower() in accepted_values:
        log.info("%s has nothing to do here: that value is how jaxserve always works", display_name)
        return
    problem = f"{display_name} is not supported"
    if refused.accepted_values:
        problem += f" except as {' or '.join(refused.accepted_values)}"
    raise StartupError(problem, refused.fix)
