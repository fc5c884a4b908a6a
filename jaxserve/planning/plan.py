"""What `jaxserve plan` reports: how a model would use GPUs of some kind, and what to change."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxserve.config.settings import Config
from jaxserve.models.spec import ModelConfig
from jaxserve.planning import advice as fitting
from jaxserve.planning import memory
from jaxserve.planning.layouts import Layout, advise_layout, list_layouts
from jaxserve_sharding.gpus import GPUS, Gpu
from jaxserve_sharding.memory import Budget


@dataclass(frozen=True)
class StagePlan:
    layers: int
    weights_bytes_per_device: int
    kv_cache_bytes_per_device: int


@dataclass(frozen=True)
class Plan:
    """Its fields are the keys of --json."""

    fits: bool
    gpu: str
    devices: int
    dtype: str
    usable_bytes_per_device: int
    weights_bytes_per_device: int
    working_bytes_per_device: int
    advice: list[str]
    problem: str | None = None
    kv_cache_bytes_per_device: int = 0
    kv_cache_tokens: int = 0
    max_model_len: int = 0
    max_num_seqs: int = 0
    max_concurrency: float = 0  # Requests of `max_model_len` that the pool holds.
    hosts: int = 1
    stages: Sequence[StagePlan] = ()
    layouts: Sequence[Layout] = ()  # Every way to use these GPUs, this one too.


def make_plan(config: Config, model: ModelConfig, gpu: Gpu, working: int | None = None) -> Plan:
    """`working` takes the place of the estimate."""
    config = dataclasses.replace(config, nnodes=(hosts := memory.hosts_of(config)))
    dtype = memory.gpu_dtype(config.dtype, model.dtype, gpu.capability[0])
    usable = gpu.share(config.gpu_memory_utilization)
    measure = (lambda _: working) if working else None
    layouts = list_layouts(config, model, dtype, usable)

    def made(fits: bool, budgets: list[Budget], pages: int, advice: list[str], **more: Any) -> Plan:
        stages = [
            StagePlan(len(stage.layers), budget.weights, pages * budget.page)
            for stage, budget in zip(memory.stages_of(config, model), budgets, strict=True)
        ]
        weights, pool = max(budget.weights for budget in budgets), pages * max(budget.page for budget in budgets)
        more |= {"kv_cache_bytes_per_device": pool, "hosts": hosts, "stages": stages, "layouts": layouts}
        return Plan(fits, gpu.name, config.devices, dtype, usable, weights, budgets[0].working, advice, **more)

    try:
        limits, budgets = fitting.plan_limits(config, model, dtype, gpu=True, usable=usable, measure=measure)
    except fitting.NoRoom as refusal:
        elsewhere = [
            f"--gpu {other.name}"
            for other in sorted(GPUS.values(), key=lambda each: each.memory)
            if other.memory > gpu.memory
            and fitting.useful_limits(config, model, dtype, other.share(config.gpu_memory_utilization))
        ]
        rearranged = [layout.flags for layout in layouts if layout.kv_cache_tokens and not layout.is_that_of(config)]
        advice = rearranged[:1] + refusal.advice + elsewhere[:1] or [refusal.fix]
        return made(False, refusal.budgets, 0, advice, problem=refusal.problem)
    tokens, advice = limits.pages * limits.page_size, []
    if limits.max_length < (config.max_model_len or model.max_length):
        whole = dataclasses.replace(config, max_model_len=model.max_length)
        changes = fitting.changes_that_fit(whole, model, dtype, usable)
        whole_length = f"would hold the model's whole {model.max_length} tokens"
        advice = [f"{change} {whole_length}{_on_gpus(config, change)}" for change in changes]
    return made(
        True,
        budgets,
        limits.pages,
        advice + advise_layout(config, model, layouts),
        kv_cache_tokens=tokens,
        max_model_len=limits.max_length,
        max_num_seqs=limits.slots,
        max_concurrency=round(tokens / limits.max_length, 2),
    )


def _on_gpus(config: Config, change: str) -> str:
    """A change is to one setting, and keeps the others."""
    name, value, *_ = change.split()
    others = {
        "--tensor-parallel-size": config.pipeline_parallel_size,
        "--pipeline-parallel-size": config.tensor_parallel_size,
    }
    return f", on {others[name] * int(value)} GPUs" if name in others else ""
