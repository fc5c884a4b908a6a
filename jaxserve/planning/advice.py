"""Finds the changes of settings that would make a model fit on its devices."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from jaxserve.config.settings import Config, flag
from jaxserve.errors import StartupError
from jaxserve.models.kv_format import KvFormat
from jaxserve.models.model_config import ModelConfig
from jaxserve.planning.limits import Limits
from jaxserve.planning.memory import DoesNotFit, MeasureWorkingBytes, MemoryBudget, MemoryPlan, plan_memory
from jaxserve_sharding.gpus import GPUS_PER_HOST
from jaxserve_sharding.padding import ceil_div

MAX_ADVISED_UTILIZATION = 0.95  # CUDA's context and NCCL need the rest.
USEFUL_LENGTH = 4096  # Without --max-model-len, a change that leaves a shorter context is not advised.


class NoRoom(StartupError):
    """The model does not fit. Any one piece of the advice would be enough."""

    def __init__(self, problem: str, budgets: list[MemoryBudget], advice: list[str]) -> None:
        super().__init__(problem, ", or ".join(advice) or "a smaller model")
        self.budgets = budgets
        self.advice = advice


class SettingChange(NamedTuple):
    flags: str
    num_devices: int  # After the change.


def plan_limits(
    config: Config,
    model: ModelConfig,
    dtype: str,
    *,
    gpu: bool,
    usable: int,
    measure: MeasureWorkingBytes | None = None,
) -> MemoryPlan:
    """Does what `plan_memory` does, but raises NoRoom, with advice."""
    try:
        return plan_memory(config, model, dtype, gpu=gpu, usable=usable, measure=measure)
    except DoesNotFit as error:
        advice = []
        if 0 < error.longest < (config.max_model_len or 0):
            advice.append(f"--max-model-len {error.longest}")
        if config.num_gpu_blocks_override or config.kv_cache_memory_bytes:
            advice.append("another --kv-cache-memory-bytes or --num-gpu-blocks-override, or neither")
        elif gpu:
            advice += [change.flags for change in changes_that_fit(config, model, dtype, usable)]
        elif dtype == "float32":
            advice.append("--dtype bfloat16")
        raise NoRoom(str(error), error.budgets, advice) from None


def useful_limits(config: Config, model: ModelConfig, dtype: str, usable: int) -> Limits | None:
    """Returns the estimated limits on GPUs, or None unless they leave a context that is worth advising."""
    try:
        limits = plan_memory(config, model, dtype, gpu=True, usable=usable).limits
    except DoesNotFit:
        return None
    wanted_length = config.max_model_len or min(model.spec.max_model_len, USEFUL_LENGTH)
    return limits if limits.max_model_len >= wanted_length else None


def changes_that_fit(config: Config, model: ModelConfig, dtype: str, usable: int) -> list[SettingChange]:
    """Returns the smallest change of each setting that would be enough by itself on these GPUs."""
    changes = []
    for name, values in _values_to_try(config, model, dtype).items():
        for value in values:
            change = _try_setting(config, model, dtype, usable, name, value)
            if change:
                changes.append(change)
                break
    return changes


def _values_to_try(config: Config, model: ModelConfig, dtype: str) -> dict[str, Iterable[Any]]:
    percents = range(int(100 * config.gpu_memory_utilization) + 1, round(100 * MAX_ADVISED_UTILIZATION) + 1)
    token_budget = config.max_num_batched_tokens or 8192
    max_stages = min(model.spec.max_stages, 16)
    return {
        "gpu_memory_utilization": [percent / 100 for percent in percents],
        "max_num_batched_tokens": [size for size in (4096, 2048, 1024) if size < token_budget],
        "dtype": ["auto"] if config.dtype == "float32" and config.kv_cache_dtype != "float32" else [],
        "kv_cache_dtype": [] if model.kv_format.fp8 else ["fp8"],
        "enable_expert_parallel": [True] if model.spec.expert_layers() and not config.enable_expert_parallel else [],
        "tensor_parallel_size": [size for size in (2, 4, 8, 16, 32, 64) if size > config.tensor_parallel_size],
        "pipeline_parallel_size": range(config.pipeline_parallel_size + 1, max_stages + 1),
    }


def _try_setting(
    config: Config, model: ModelConfig, dtype: str, usable: int, name: str, value: Any
) -> SettingChange | None:
    """Returns the change, with the hosts that it takes, if the model then fits."""
    settings = {name: value}
    if name in ("tensor_parallel_size", "pipeline_parallel_size"):
        num_devices = config.devices // getattr(config, name) * value
        num_hosts = ceil_div(num_devices, GPUS_PER_HOST)
        if num_hosts > config.nnodes:
            settings["nnodes"] = num_hosts
    try:
        changed = dataclasses.replace(config, **settings)
    except StartupError:  # The hosts could not share such a layout evenly.
        return None

    gpu_memory = usable / config.gpu_memory_utilization
    changed_usable = int(gpu_memory * changed.gpu_memory_utilization)
    changed_dtype = "float16" if name == "dtype" else dtype
    if name == "kv_cache_dtype":
        model = msgspec.structs.replace(model, kv_format=KvFormat(fp8=True))
    if name == "enable_expert_parallel":
        weight_format = msgspec.structs.replace(model.weight_format, expert_parallel=True)
        model = msgspec.structs.replace(model, weight_format=weight_format)
    if not useful_limits(changed, model, changed_dtype, changed_usable):
        return None
    flags = " ".join(flag(key) if new is True else f"{flag(key)} {new}" for key, new in settings.items())
    return SettingChange(flags, changed.devices)
