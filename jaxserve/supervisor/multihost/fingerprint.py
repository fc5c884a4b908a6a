"""Describes what must be equal on every host of a group, and names the first difference."""

import dataclasses
from collections.abc import Sequence

from jaxserve import installation
from jaxserve.config.settings import SETTINGS, Config, flag
from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.errors import StartupError
from jaxserve_client import __version__

# Describes a host or its checkpoint. The keys are phrases that a user understands, since errors quote them.
Fingerprint = dict[str, str]

_PACKAGES = ("jax", "jaxlib", "flax")
_GPU_PACKAGES = ("jax-cuda12-plugin", "jax-cuda13-plugin", "nvidia-nccl-cu12", "nvidia-nccl-cu13")

# The settings that shape an engine. Any other setting is about one host, or matters only on rank 0.
_SHARED_GROUPS = ("placement", "memory", "scheduling", "kernels")
_SHARED_SETTINGS = ("dtype", "max_model_len", "load_format", "max_logprobs", "step_timeout")
_PER_HOST_SETTINGS = ("node_rank", "master_addr", "master_port", "max_num_queued_reqs")


def host_fingerprint(config: Config, gpus: Sequence[str]) -> Fingerprint:
    """Returns this host's versions, shared settings and kind of device. `gpus` are the names of its GPUs."""
    fingerprint = {
        "the version of jaxserve": __version__,
        "the digest of jaxserve's source": installation.source_digest()[:12],
    }
    packages = _PACKAGES + _GPU_PACKAGES if gpus else _PACKAGES
    for package, version in installation.versions(packages).items():
        fingerprint[f"the version of {package}"] = version
    for name in SETTINGS:
        if _is_shared(name):
            fingerprint[flag(name)] = _describe_setting(getattr(config, name))
    gpu_kinds = " and ".join(sorted(set(gpus)))
    fingerprint["the kind of device"] = gpu_kinds or config.device
    return fingerprint


def find_mismatch(leader: Fingerprint, follower: Fingerprint, follower_name: str) -> StartupError | None:
    """Returns an error that names the first difference, or None if there is none."""
    differences = [key for key in leader | follower if leader.get(key) != follower.get(key)]
    if not differences:
        return None
    key = differences[0]
    on_follower = follower.get(key, "absent")[:100]
    on_leader = leader.get(key, "absent")[:100]
    problem = f"{key} is {on_follower} on {follower_name}, but {on_leader} on host 0"
    if len(differences) > 1:
        problem += f", with {len(differences) - 1} more differences"
    return StartupError(problem, "the same jaxserve, GPUs, checkpoint and command on every host, but for --node-rank")


def _describe_setting(value: object) -> str:
    """Like the model, the draft may be in another folder on each host. Its checkpoint is compared instead."""
    if isinstance(value, SpeculativeConfig):
        fields = dataclasses.asdict(value)
        return " ".join(str(item) for key, item in fields.items() if key not in ("model", "revision"))
    return "not given" if value is None else str(value)


def _is_shared(name: str) -> bool:
    if name in _PER_HOST_SETTINGS:
        return False
    return name in _SHARED_SETTINGS or SETTINGS[name].metadata["group"] in _SHARED_GROUPS
