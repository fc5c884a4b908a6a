"""What must be the same on every host of a group, and how a difference is named."""

import contextlib
import hashlib
import importlib.metadata
import importlib.resources
from collections.abc import Sequence
from pathlib import Path

import jaxserve_kernels
import jaxserve_sharding
from jaxserve.config.settings import SETTINGS, Config, flag
from jaxserve.errors import StartupError
from jaxserve.supervisor.multihost.channel import Facts
from jaxserve_client import __version__

_PACKAGES = ("jax", "jaxlib", "flax", "jax-cuda12-plugin", "jax-cuda13-plugin", "nvidia-nccl-cu12", "nvidia-nccl-cu13")
# The settings that shape an engine. Any other is about one host, or matters only on rank 0.
_SHARED_GROUPS = ("placement", "memory", "scheduling", "kernels")
_ALSO_SHARED = ("dtype", "max_model_len", "load_format", "max_logprobs", "step_timeout")
_OWN = ("node_rank", "master_addr", "master_port", "max_num_queued_reqs")


def host_facts(config: Config, gpus: Sequence[str]) -> Facts:
    facts = {"the version of jaxserve": __version__, "the digest of jaxserve's source": _source_digest()}
    for package in _PACKAGES if gpus else _PACKAGES[:3]:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[f"the version of {package}"] = importlib.metadata.version(package)
    for name, setting in SETTINGS.items():
        if (setting.metadata["group"] in _SHARED_GROUPS or name in _ALSO_SHARED) and name not in _OWN:
            value = getattr(config, name)
            facts[flag(name)] = "not given" if value is None else str(value)
    return facts | {"the kind of device": " and ".join(sorted(set(gpus))) or config.device}


def _source_digest() -> str:
    """Installs from two commits can bear one version."""
    digest = hashlib.sha256()
    for folder in (str(importlib.resources.files("jaxserve")), *jaxserve_kernels.__path__, *jaxserve_sharding.__path__):
        for path in sorted(path for path in Path(folder).rglob("*") if path.suffix in (".py", ".h", ".cc")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def mismatch(ours: Facts, theirs: Facts, host: str) -> StartupError | None:
    names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    if not names:
        return None
    name, more = names[0], f", with {len(names) - 1} more differences" if names[1:] else ""
    there, here = (facts.get(name, "absent")[:100] for facts in (theirs, ours))
    return StartupError(
        f"{name} is {there} on {host}, but {here} on host 0{more}",
        "the same jaxserve, GPUs, checkpoint and command on every host, but for --node-rank",
    )
