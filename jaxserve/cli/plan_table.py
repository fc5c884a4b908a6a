"""Formats the result of `jaxserve plan` for a terminal."""

from jaxserve.config.settings import Config
from jaxserve.ipc.messages import AotCompileResult
from jaxserve.models.model_config import ModelConfig
from jaxserve.planning.limits import Limits
from jaxserve.planning.memory import wanted_slots
from jaxserve.planning.placement import describe_expert_layout, describe_experts_of_replicas
from jaxserve.planning.plan import DeploymentPlan
from jaxserve.planning.state_pool import SHORT_REQUEST
from jaxserve_sharding.byte_sizes import GIB, format_bytes
from jaxserve_sharding.gpus import GPUS


def format_plan(
    plan: DeploymentPlan, limits: Limits | None, config: Config, model: ModelConfig, compiled: AotCompileResult | None
) -> str:
    lines = [_verdict(plan, config, model)]
    if text := describe_expert_layout(model, config.tensor_parallel_size):
        lines.append(f"{text[0].upper()}{text[1:]}.")
    if text := describe_experts_of_replicas(config, model):
        lines.append(f"{text[0].upper()}{text[1:]}.")
    lines.append("")
    lines += _memory_rows(plan, config, is_compiled=compiled is not None)
    if limits:
        lines += _capacity_rows(plan, limits, config, model)
    if len(plan.stages) > 1:
        lines += _stage_rows(plan)
    if compiled:
        lines += _compiled_rows(compiled, model)
    if len(plan.layouts) > 1 and any(layout.kv_cache_tokens for layout in plan.layouts):
        whose = "a replica's" if plan.replicas > 1 else "these"
        lines += ["", f"KV tokens in each layout of {whose} GPUs, by the estimate:", *_layout_rows(plan)]
    if len(plan.replica_layouts) > 1 and any(layout.kv_cache_tokens for layout in plan.replica_layouts):
        lines += ["", "KV tokens in all with each number of replicas, by the estimate:", *_replica_rows(plan)]
    if plan.problem:
        lines += ["", f"{plan.problem[0].upper()}{plan.problem[1:]}. Any one of these would make it fit:"]
    elif plan.advice:
        lines += ["", "Worth a look, with your other flags:"]
    lines += [f"  {advice}" for advice in plan.advice]
    return "\n".join(lines)


def _verdict(plan: DeploymentPlan, config: Config, model: ModelConfig) -> str:
    text = f"{config.model} {'fits' if plan.fits else 'does not fit'} on {plan.devices} x {plan.gpu}"
    if plan.replicas > 1:
        text += f" as {plan.replicas} replicas"
    if plan.hosts > 1:
        text += f" in {plan.hosts} hosts (--nnodes {plan.hosts})"
    text += f", in {plan.dtype}"
    if model.weight_format.quantization:
        text += f" with {model.weight_format.quantization} weights"
    if model.kv_format.fp8:
        text += ", with an fp8 KV cache"
    return f"{text}."


def _memory_rows(plan: DeploymentPlan, config: Config, *, is_compiled: bool) -> list[str]:
    share = f"{config.gpu_memory_utilization:g} of {GPUS[plan.gpu].memory / GIB:.1f} GiB"
    weights_note = "in the stage with most" if len(plan.stages) > 1 else ""
    working_note = "by the compiler" if is_compiled else "an estimate"
    rows = [
        _row("usable, on each GPU", _gib(plan.usable_bytes_per_device), share),
        _row("  weights", _gib(plan.weights_bytes_per_device), weights_note),
    ]
    if plan.draft_weights_bytes_per_device:
        draft_note = f"{config.draft_name}, in the last stage" if len(plan.stages) > 1 else f"{config.draft_name}"
        rows.append(_row("    of which the draft", _gib(plan.draft_weights_bytes_per_device), draft_note))
    rows.append(_row("  working memory", _gib(plan.working_bytes_per_device), working_note))
    return rows


def _capacity_rows(plan: DeploymentPlan, limits: Limits, config: Config, model: ModelConfig) -> list[str]:
    pool_note = f"{plan.kv_cache_tokens:,} tokens across the GPUs"
    if plan.replicas > 1:
        pool_note = f"{plan.kv_cache_tokens:,} tokens in each replica, {plan.total_kv_cache_tokens:,} in all"
    if model.draft:
        pool_note += ", with the draft's KV"
    rows = [_row("  KV pool", _gib(plan.kv_cache_bytes_per_device), pool_note)]
    if plan.recurrent_states:
        note = f"{plan.recurrent_states:,} x {format_bytes(plan.recurrent_state_bytes_per_device)}"
        note += ": one for each running request"
        if config.enable_prefix_caching:
            note += f", and {plan.recurrent_states - plan.max_num_seqs:,} or more snapshots"
        rows.append(_row("  recurrent states", _gib(plan.state_pool_bytes_per_device), note))
    if config.kv_offloading_size:
        note = f"of each host's memory, for about {plan.host_cache_tokens:,} tokens"
        if plan.recurrent_states:
            note += ", less what snapshots take"
        rows.append(_row("host cache", _gib(config.host_cache_bytes), note))
    rows.append(_row("longest context", f"{plan.max_model_len:,}", f"the model allows {model.spec.max_model_len:,}"))
    windows = sorted({window for window in limits.cache.windows if window})
    if windows:
        rows.append(_row("sliding window", f"{windows[-1]:,}", "its layers release the pages behind it"))
    for length in sorted({plan.max_model_len, min(SHORT_REQUEST, plan.max_model_len)}, reverse=True):
        num_requests = int(limits.concurrency(length))
        note = ""
        if num_requests >= plan.max_num_seqs and plan.max_num_seqs < wanted_slots(config, gpu=True):
            note = "the recurrent states are the limit"
        elif num_requests > plan.max_num_seqs:
            note = f"--max-num-seqs is the limit; the pool holds {num_requests:,}"
        if plan.replicas > 1:
            note = f"in each replica; {note}" if note else "in each replica"
        rows.append(_row(f"requests of {length:,} at once", f"{min(num_requests, plan.max_num_seqs):,}", note))
    return rows


def _stage_rows(plan: DeploymentPlan) -> list[str]:
    rows = []
    for number, stage in enumerate(plan.stages, 1):
        note = "of weights"
        if plan.fits:
            note += f", and {_gib(stage.kv_cache_bytes_per_device)} of KV"
        if stage.state_pool_bytes_per_device:
            note += f" and {_gib(stage.state_pool_bytes_per_device)} of states"
        rows.append(_row(f"stage {number}: {stage.layers} layers", _gib(stage.weights_bytes_per_device), note))
    return rows


def _compiled_rows(compiled: AotCompileResult, model: ModelConfig) -> list[str]:
    rows = [_row("attention, as compiled", compiled.attention_backend)]
    if model.spec.expert_layers():
        rows.append(_row("experts, as compiled", compiled.linear_backend))
    elif model.weight_format.has_packed_weights:
        rows.append(_row("packed matmuls, as compiled", compiled.linear_backend))
    outside = (
        f"and {compiled.decode_launches_outside_graphs} launches outside them, for {compiled.decode_tokens} tokens"
    )
    rows.append(_row("all-reduces in a step", str(compiled.all_reduces)))
    rows.append(_row("CUDA graphs in a decode step", str(compiled.decode_cuda_graphs), outside))
    rows.append(_row("NCCL calls in it", str(compiled.decode_nccl_calls)))
    in_largest = f"and {compiled.largest_launches_per_layer} in the largest step"
    rows.append(_row("launches for each layer in it", str(compiled.decode_launches_per_layer), in_largest))
    return rows


def _layout_rows(plan: DeploymentPlan) -> list[str]:
    rows = []
    for layout in plan.layouts:
        name = f"  -tp {layout.tensor_parallel_size} -pp {layout.pipeline_parallel_size}"
        rows.append(_row(name, f"{layout.kv_cache_tokens:,}" if layout.kv_cache_tokens else "no fit"))
    return rows


def _replica_rows(plan: DeploymentPlan) -> list[str]:
    rows = []
    for layout in plan.replica_layouts:
        name = f"  -dp {layout.data_parallel_size} -tp {layout.tensor_parallel_size}"
        if layout.kv_cache_tokens:
            note = f"requests of {layout.max_model_len:,}; {layout.cost_of_a_death}"
            rows.append(_row(name, f"{layout.kv_cache_tokens:,}", note))
        else:
            rows.append(_row(name, "no fit"))
    return rows


def _row(name: str, value: str, note: str = "") -> str:
    return f"{name:<30}{value:>12}   {note}".rstrip()


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / GIB:.2f} GiB"
