"""Fits a model to its devices, or finds the changes of settings that would make it fit."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from jaxserve.config.settings import Config, flag
from jaxserve.errors import StartupError
from jaxserve.models.spec import ModelConfig
from jaxserve.planning.limits import Limits
from jaxserve.planning.memory import Measure, budgets_of, limits_within
from jaxserve_sharding.gpus import GPUS_A_HOST
from jaxserve_sharding.memory import Budget, DoesNotFit

MOST_UTILIZATION = 0.95  # That is ever advised: CUDA's context and NCCL need the rest.
USEFUL_LENGTH = 4096  # With no --max-model-len, a change that leaves a shorter context is not advised.


class NoRoom(StartupError):
    def __init__(self, problem: str, budgets: list[Budget], advice: list[str]) -> None:
        super().__init__(problem, ", or ".join(advice) or "a smaller model")
        self.budgets, self.advice = budgets, advice


def plan_limits(
    config: Config, model: ModelConfig, dtype: str, *, gpu: bool, usable: int, measure: Measure | None = None
) -> tuple[Limits, list[Budget]]:
    """With a budget for each stage. Raises NoRoom. `measure` compiles, so only a GPU that the weights fit calls it."""
    budgets = budgets_of(config, model, dtype, gpu, usable, measure)
    try:
        return limits_within(config, model, budgets, gpu), budgets
    except DoesNotFit as error:
        given = config.max_model_len or 0
        advice = [f"--max-model-len {error.longest}"] if 0 < error.longest < given else []
        if config.num_gpu_blocks_override or config.kv_cache_memory_bytes:
            advice.append("another --kv-cache-memory-bytes or --num-gpu-blocks-override, or neither")
        elif gpu:
            advice += changes_that_fit(config, model, dtype, usable)
        elif dtype == "float32":
            advice.append("--dtype bfloat16")
        raise NoRoom(str(error), budgets, advice) from None


def useful_limits(config: Config, model: ModelConfig, dtype: str, usable: int) -> Limits | None:
    """On GPUs, by the estimate. None unless they leave a context that is worth advising."""
    try:
        limits = limits_within(config, model, budgets_of(config, model, dtype, True, usable), True)
    except DoesNotFit:
        return None
    return limits if limits.max_length >= (config.max_model_len or min(model.max_length, USEFUL_LENGTH)) else None


def changes_that_fit(config: Config, model: ModelConfig, dtype: str, usable: int) -> list[str]:
    """For each setting that would be enough by itself on these GPUs, its smallest change, with the hosts it takes."""
    memory, tokens = usable / config.gpu_memory_utilization, config.max_num_batched_tokens or 8192

    def advice(name: str, value: Any) -> str | None:
        changes = {name: value}
        if name.endswith("parallel_size"):
            devices = config.devices // getattr(config, name) * value
            if (hosts := -(-devices // GPUS_A_HOST)) > config.nnodes:
                changes["nnodes"] = hosts
        try:
            changed = dataclasses.replace(config, **changes)
        except StartupError:  # The hosts could not share such a layout evenly.
            return None
        share = int(memory * changed.gpu_memory_utilization)
        fits = useful_limits(changed, model, "float16" if name == "dtype" else dtype, share)
        return " ".join(f"{flag(name)} {value}" for name, value in changes.items()) if fits else None

    hundredths = range(int(100 * config.gpu_memory_utilization) + 1, round(100 * MOST_UTILIZATION) + 1)
    candidates: dict[str, Iterable[Any]] = {
        "gpu_memory_utilization": [each / 100 for each in hundredths],
        "max_num_batched_tokens": [each for each in (4096, 2048, 1024) if each < tokens],
        "dtype": ["auto"] if dtype == "float32" else [],
        "tensor_parallel_size": [each for each in (2, 4, 8, 16, 32, 64) if each > config.tensor_parallel_size],
        "pipeline_parallel_size": range(config.pipeline_parallel_size + 1, min(len(model.windows), 16) + 1),
    }
    found = (next(filter(None, (advice(name, value) for value in values)), None) for name, values in candidates.items())
    return [*filter(None, found)]
