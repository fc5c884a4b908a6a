"""What `jaxserve plan` reports: how a model would use GPUs of some kind, and what to change."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from jaxserve.config.settings import Config
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.weights import bytes_per_device
from jaxserve.planning.advice import NoRoom, changes_that_fit, plan_limits, useful_limits
from jaxserve.planning.limits import Limits
from jaxserve.planning.memory import MemoryBudget
from jaxserve.planning.parallel_layouts import ParallelLayout, advise_layout, list_layouts
from jaxserve.planning.placement import gpu_dtype, hosts_of, stages_of
from jaxserve.planning.replica_layouts import ReplicaLayout, advise_replicas, best_replica_layout, list_replica_layouts
from jaxserve_sharding.gpus import GPUS, Gpu


@dataclass(frozen=True)
class StagePlan:
    layers: int
    weights_bytes_per_device: int
    kv_cache_bytes_per_device: int
    state_pool_bytes_per_device: int


@dataclass(frozen=True)
class DeploymentPlan:
    """Its fields are the keys of --json. Unless they say otherwise, they describe one replica."""

    fits: bool
    gpu: str
    devices: int  # Of all replicas.
    dtype: str
    usable_bytes_per_device: int
    weights_bytes_per_device: int
    draft_weights_bytes_per_device: int  # The draft's part of the last stage's weights. It is 0 without a draft.
    working_bytes_per_device: int
    advice: list[str]
    problem: str | None
    kv_cache_bytes_per_device: int  # It includes the draft's KV for the same tokens.
    kv_cache_tokens: int
    state_pool_bytes_per_device: int  # This and the next two are 0 unless the model has recurrent layers.
    recurrent_states: int  # One for each running request. The others are snapshots for the prefix cache.
    recurrent_state_bytes_per_device: int
    max_model_len: int
    max_num_seqs: int
    max_concurrency: float  # How many requests of `max_model_len` the KV cache holds.
    hosts: int
    stages: Sequence[StagePlan]
    layouts: Sequence[ParallelLayout]  # Every way to use a replica's GPUs, this one too.
    replicas: int
    total_kv_cache_tokens: int  # Over all replicas.
    replica_layouts: Sequence[ReplicaLayout]  # Every way to divide the GPUs among replicas. Several hosts have none.
    host_cache_tokens: int  # About how many --kv-offloading-size holds, for all replicas together.


def make_plan(
    config: Config, model: ModelConfig, gpu: Gpu, working_bytes: int | None = None
) -> tuple[DeploymentPlan, Limits | None]:
    """Returns the plan, and the engine's limits if the model fits. `working_bytes` takes the place of the estimate."""
    config = dataclasses.replace(config, nnodes=hosts_of(config))
    dtype = gpu_dtype(config.dtype, model.spec, gpu.capability[0])
    usable = gpu.share(config.gpu_memory_utilization)
    measure = (lambda _: working_bytes) if working_bytes else None
    layouts = list_layouts(config, model, dtype, usable)
    replica_layouts = list_replica_layouts(config, model, dtype, usable)
    num_replicas = config.data_parallel_size

    limits: Limits | None = None
    problem = None
    try:
        limits, budgets = plan_limits(config, model, dtype, gpu=True, usable=usable, measure=measure)
        advice = _advise_on_length(config, model, dtype, usable, limits)
        advice += advise_layout(config, model, layouts, has_nvlink=gpu.nvlinks > 0)
        advice += advise_replicas(config, replica_layouts, num_replicas * limits.kv_cache_tokens)
    except NoRoom as no_room:
        budgets = no_room.budgets
        problem = no_room.problem
        other_layouts = [layout.flags for layout in layouts if layout.kv_cache_tokens and not layout.matches(config)]
        best = best_replica_layout(replica_layouts)
        if best and best.data_parallel_size != num_replicas:
            other_layouts.insert(0, best.flags)
        advice = other_layouts[:1] + no_room.advice + _larger_gpus(config, model, dtype, gpu)[:1]
        advice = advice or [no_room.fix]

    num_pages = limits.num_pages if limits else 0
    stages = [
        StagePlan(len(stage.layers), budget.weights, num_pages * budget.page, budget.states if limits else 0)
        for stage, budget in zip(stages_of(config, model), budgets, strict=True)
    ]
    plan = DeploymentPlan(
        fits=limits is not None,
        gpu=gpu.name,
        devices=config.devices * num_replicas,
        dtype=dtype,
        usable_bytes_per_device=usable,
        weights_bytes_per_device=max(stage.weights_bytes_per_device for stage in stages),
        draft_weights_bytes_per_device=_draft_weight_bytes(config, model, dtype),
        working_bytes_per_device=budgets[0].working,
        advice=advice,
        problem=problem,
        kv_cache_bytes_per_device=max(stage.kv_cache_bytes_per_device for stage in stages),
        kv_cache_tokens=limits.kv_cache_tokens if limits else 0,
        state_pool_bytes_per_device=max(stage.state_pool_bytes_per_device for stage in stages),
        recurrent_states=limits.num_states if limits else 0,
        recurrent_state_bytes_per_device=max(budget.state for budget in budgets),
        max_model_len=limits.max_model_len if limits else 0,
        max_num_seqs=limits.max_num_seqs if limits else 0,
        max_concurrency=round(limits.concurrency(limits.max_model_len), 2) if limits else 0,
        hosts=config.nnodes,
        stages=stages,
        layouts=layouts,
        replicas=num_replicas,
        total_kv_cache_tokens=num_replicas * limits.kv_cache_tokens if limits else 0,
        replica_layouts=replica_layouts,
        host_cache_tokens=_host_cache_tokens(config, limits, budgets) if limits else 0,
    )
    return plan, limits


def _host_cache_tokens(config: Config, limits: Limits, budgets: Sequence[MemoryBudget]) -> int:
    page_bytes = config.tensor_parallel_size * sum(budget.page for budget in budgets)
    return limits.cache.num_tokens(config.nnodes * config.host_cache_bytes // page_bytes)


def _draft_weight_bytes(config: Config, model: ModelConfig, dtype: str) -> int:
    if not model.draft:
        return 0
    stage = model.draft.single_stage(config.tensor_parallel_size)
    return bytes_per_device(model.draft.weights(stage), dtype)


def _advise_on_length(config: Config, model: ModelConfig, dtype: str, usable: int, limits: Limits) -> list[str]:
    """If the KV cache cuts the context short, says what would hold all of it."""
    full_length = model.spec.max_model_len
    if limits.max_model_len >= (config.max_model_len or full_length):
        return []
    with_full_length = dataclasses.replace(config, max_model_len=full_length)
    holds_all = f"would hold the model's whole {full_length} tokens"
    length_flag = ""
    if limits.num_states:  # Recurrent states give way only to a length that is asked for.
        length_flag = f" --max-model-len {full_length}"
        if with_fewer_states := useful_limits(with_full_length, model, dtype, usable):
            return [f"{length_flag.strip()} {holds_all}, and run {with_fewer_states.max_num_seqs} requests at once"]
    advice = []
    for change in changes_that_fit(with_full_length, model, dtype, usable):
        text = f"{change.flags}{length_flag} {holds_all}"
        if change.num_devices != config.devices:
            text += f", on {change.num_devices * config.data_parallel_size} GPUs"
        advice.append(text)
    return advice


def _larger_gpus(config: Config, model: ModelConfig, dtype: str, gpu: Gpu) -> list[str]:
    """Returns the flags for the larger GPUs that the model would fit on, smallest first."""
    flags = []
    for other in sorted(GPUS.values(), key=lambda candidate: candidate.memory):
        usable = other.share(config.gpu_memory_utilization)
        if other.memory > gpu.memory and useful_limits(config, model, dtype, usable):
            flags.append(f"--gpu {other.name}")
    return flags
