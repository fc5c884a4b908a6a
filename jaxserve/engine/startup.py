"""Brings an engine from its settings to ready, and tells the front end of each phase."""

from collections.abc import Sequence
from functools import partial

import jax

from jaxserve.checkpoint.loader import WeightLoader
from jaxserve.checkpoint.parallel_load import place_all
from jaxserve.checkpoint.updates import UpdatedTensors
from jaxserve.config.settings import Config, flag
from jaxserve.engine.core import EngineCore
from jaxserve.engine.devices import collectives
from jaxserve.engine.devices.backends import choose_backends, choose_draft_backends
from jaxserve.engine.devices.open import Notify, OpenDevices, open_mesh, usable_bytes
from jaxserve.engine.kv_cache.host.host_cache import Copiers
from jaxserve.engine.multihost import jax_distributed
from jaxserve.engine.multihost.peers import Peers
from jaxserve.engine.open_host_cache import open_host_cache
from jaxserve.engine.open_weights import OpenWeights, open_weights
from jaxserve.engine.runner.draft_runner import DraftRunner
from jaxserve.engine.runner.executables import ExecutableLoader, measure_temp_bytes
from jaxserve.engine.runner.model_runner import ModelRunner
from jaxserve.engine.runner.pipeline import Pipeline
from jaxserve.engine.runner.program_cache import ProgramCache
from jaxserve.engine.runner.programs.stage import Programs
from jaxserve.engine.runner.programs.xla_options import compiler_options, matmul_options
from jaxserve.engine.runner.stage_transfer import StageTransfer
from jaxserve.engine.runner.state import allocate_state
from jaxserve.engine.scheduler.scheduler import Scheduler
from jaxserve.engine.step_costs import measure_step_costs
from jaxserve.engine.warm_up import warm_up
from jaxserve.engine.weight_updater import WeightUpdater
from jaxserve.ipc.messages import Notice, Progress, Ready, Start, StepCosts
from jaxserve.layers.runtime import Runtime
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.weight_format import QuantScheme, WeightFormat
from jaxserve.planning import advice
from jaxserve.planning.limits import Limits
from jaxserve.planning.memory import wanted_slots
from jaxserve.planning.placement import describe_expert_layout, stages_of
from jaxserve.planning.working_memory import uncounted_bytes
from jaxserve_sharding import gpus
from jaxserve_sharding.mesh import stage_mesh


def start_engine(
    start: Start, notify: Notify, peers: Peers | None = None, descriptors: Sequence[int] = ()
) -> tuple[EngineCore, Ready]:
    """Whatever hosts could find out differently, they settle together. `descriptors` came with `start`."""
    config = start.config
    model = start.model_config
    peers = peers or Peers(None, notify)
    stages = stages_of(config, model)
    mesh, target, dtype = _open_devices(start, peers, notify)
    is_gpu = target.capability is not None
    options = compiler_options(config)
    if target.capability is not None:
        tuning = gpus.tuning_for(mesh.local_devices[0].device_kind, target.capability)
        options |= matmul_options(tuning, model)

    meshes = [stage_mesh(mesh, stage) for stage in stages]
    for devices in meshes:
        if devices.size > 1 and devices.local_devices:
            collectives.check_all_reduce(devices, dtype, options, notify)
    if start.group:
        peers.wait_for_all()
        collectives.report_bandwidth(mesh, config, options, notify)
    chosen = choose_backends(config, model, dtype, target, start.disabled_kernels, notify)
    kernels = chosen.load(target, dtype)
    runtimes = [Runtime(devices, kernels) for devices in meshes]
    draft_chosen = choose_draft_backends(config, model, dtype, target, start.disabled_kernels, notify)
    draft_runtime = Runtime(meshes[-1], draft_chosen.load(target, dtype)) if draft_chosen else None
    all_chosen = [chosen, draft_chosen] if draft_chosen else [chosen]
    cache = ProgramCache(
        config, kernels=([(each.attention, each.delta_net, each.linear) for each in all_chosen], target)
    )
    if not is_gpu:
        _mention_gpu_flags(config, notify)
    if text := describe_expert_layout(model, config.tensor_parallel_size):
        notify(Notice(text))

    def make_programs(limits: Limits) -> list[Programs]:
        return [
            Programs(model, stage, runtime, limits, dtype, options, draft_runtime)
            for stage, runtime in zip(stages, runtimes, strict=True)
        ]

    def measure_working_bytes(limits: Limits) -> int:
        if start.working_bytes:
            return start.working_bytes
        local_stages = filter(_is_local, make_programs(limits))
        on_this_host = max(measure_temp_bytes(programs, cache) + programs.state_bytes for programs in local_stages)
        return max(peers.gather(on_this_host)) + uncounted_bytes(config, model, dtype, limits)

    notify(Progress("sizing the KV pool"))
    usable_here = min(usable_bytes(device, config) for device in mesh.local_devices)
    usable = min(peers.gather(usable_here))
    limits, budgets = advice.plan_limits(config, model, dtype, gpu=is_gpu, usable=usable, measure=measure_working_bytes)
    if limits.max_model_len < (config.max_model_len or model.spec.max_model_len):
        flag_to_change = "--max-model-len" if limits.num_states else "--kv-cache-memory-bytes"
        text = f"requests are limited to {limits.max_model_len} tokens, all that the KV pool holds"
        text += f"; the model allows {model.spec.max_model_len} (see {flag_to_change})"
        notify(Notice(text, warning=True))
    if limits.max_num_seqs < wanted_slots(config, is_gpu):
        text = f"at most {limits.max_num_seqs} requests run at once, since the memory holds {limits.num_states} "
        text += "recurrent states, snapshots included"
        is_cut_by_length = bool(config.max_model_len) and limits.concurrency(limits.max_model_len) < 1.1
        if is_cut_by_length:
            text += "; a shorter --max-model-len leaves room for more"
        notify(Notice(text, warning=is_cut_by_length or bool(config.max_num_seqs)))

    file_descriptors = descriptors[:-1] if config.kv_offloading_size else descriptors
    weights = open_weights(start, file_descriptors, dtype)
    loader = WeightLoader(model, weights.target, dtype)
    pipeline = _make_pipeline(make_programs(limits), loader, weights, cache, notify)
    checksum = weights.verify()

    peers.wait_for_all()
    notify(Progress("running the first steps", deadline=max(config.step_timeout, 300)))
    warm_up(pipeline, limits, has_lora=model.weight_format.lora_slots > 0)
    copiers = None
    if config.kv_offloading_size:
        copier = open_host_cache(start, descriptors[-1], pipeline, limits, dtype, checksum, notify)
        copiers = Copiers(copier, peers)
    step_costs = _find_step_costs(start, pipeline, limits, peers)
    peers.wait_for_all()

    scheduler = Scheduler(
        limits,
        prefix_caching=config.enable_prefix_caching,
        num_stages=len(stages),
        num_lora_slots=model.weight_format.lora_slots,
        speculation=config.speculative_config,
        step_costs=step_costs,
        copiers=copiers,
    )
    ready = Ready(
        device=mesh.local_devices[0].device_kind,
        devices=mesh.size,
        dtype=dtype,
        attention_backend=chosen.attention_names,
        quantization=_describe_quantization(model.weight_format, chosen.linear, kernels.quantised.eight_bit),
        kv_quantization=_describe_kv_quantization(model),
        disabled_kernels=list(dict.fromkeys(kernel for each in all_chosen for kernel in each.disabled)),
        max_model_len=limits.max_model_len,
        max_num_seqs=limits.max_num_seqs,
        kv_pages=limits.num_pages,
        kv_tokens=limits.kv_cache_tokens,
        weight_bytes=max(budget.weights for budget in budgets),
        working_bytes=budgets[0].working,
        kv_bytes=limits.num_pages * max(budget.page for budget in budgets),
        num_states=limits.num_states,
        state_bytes=max(budget.states for budget in budgets),
        checksum=checksum,
        step_costs=step_costs,
    )
    updater = None
    if isinstance(weights.target, UpdatedTensors):
        updater = WeightUpdater(pipeline.runners, loader, weights.target)
    return EngineCore(scheduler, pipeline, peers.relay, updater), ready


def _open_devices(start: Start, peers: Peers, notify: Notify) -> OpenDevices:
    """All hosts take rank 0's type and matmul. If one of them lacks the native kernels, none uses them."""
    if start.group:
        jax_distributed.join(start.group, start.config)
    mesh, target, dtype = open_mesh(start.config, start.model_config.spec, notify)
    dtype, has_matrix_unit = peers.gather((dtype, target.matrix_unit))[0]
    reasons = [reason for reason in peers.gather(target.no_native) if reason]
    target = target._replace(no_native=reasons[0] if reasons else None, matrix_unit=has_matrix_unit)
    return OpenDevices(mesh, target, dtype)


def _mention_gpu_flags(config: Config, notify: Notify) -> None:
    for name in ("enforce_eager", "disable_custom_all_reduce"):
        if getattr(config, name):
            notify(Notice(f"{flag(name)} has nothing to do on a CPU: it is about how XLA drives a GPU"))


def _is_local(programs: Programs) -> bool:
    return bool(programs.runtime.mesh.local_devices)


def _find_step_costs(start: Start, pipeline: Pipeline, limits: Limits, peers: Peers) -> StepCosts | None:
    """Returns None unless the engine has to choose a drafter's number of drafts."""
    speculation = start.config.speculative_config
    if not speculation or not start.model_config.draft or speculation.drafts_by_batch_size:
        return None
    if all(peers.gather(start.step_costs is not None)):
        return start.step_costs
    return measure_step_costs(pipeline, limits)


def _make_pipeline(
    stages: list[Programs], loader: WeightLoader, tensors: OpenWeights, cache: ProgramCache, notify: Notify
) -> Pipeline:
    local_stages = [programs for programs in stages if _is_local(programs)]
    limits = stages[0].limits

    def show_compiling(programs: Programs, num_done: int, total: int) -> None:
        which = f" stage {stages.index(programs) + 1} of {len(stages)}" if len(stages) > 1 else ""
        notify(Progress(f"compiling{which}", num_done, total))

    executable_loaders = [ExecutableLoader(programs, cache) for programs in local_stages]
    weights = _load_weights(local_stages, loader, notify)
    draft_weights = _load_draft_weights(local_stages[-1], weights[-1], tensors, notify)
    executables = []
    for programs, executable_loader in zip(local_stages, executable_loaders, strict=True):
        show_compiling(programs, 0, 0)
        executables.append(executable_loader.finish(partial(show_compiling, programs)))
    # The KV cache comes last, because a GPU's compiler borrows memory to autotune.
    states = [allocate_state(programs.state_shapes, gpu=limits.gpu) for programs in local_stages]

    runners = []
    for index, programs in enumerate(local_stages):
        state = states[index]
        drafter = DraftRunner(limits, executables[index], draft_weights, state.draft) if state.draft else None
        runners.append(ModelRunner(programs, executables[index], weights[index], state, loader.feature_order, drafter))
    first = local_stages[0]
    last = local_stages[-1]
    receiver = StageTransfer(stages[stages.index(first) - 1], first) if first.stage.receives_across else None
    sender = StageTransfer(last, stages[stages.index(last) + 1]) if last.stage.sends_across else None
    last_runner = runners.pop() if last.stage.last else None
    return Pipeline(limits, runners, last_runner, receiver, sender)


def _load_weights(stages: list[Programs], loader: WeightLoader, notify: Notify) -> list[list[jax.Array]]:
    total = sum(len(programs.weights) for programs in stages)
    num_loaded = 0
    notify(Progress("loading weights", num_loaded, total))
    weights_by_stage = []
    for programs in stages:
        arrays = []
        for array in place_all(loader, programs.weights.values(), programs.runtime.mesh):
            arrays.append(array)
            num_loaded += 1
            notify(Progress("loading weights", num_loaded, total))
        weights_by_stage.append(arrays)
    return weights_by_stage


def _load_draft_weights(
    stage: Programs, stage_weights: list[jax.Array], tensors: OpenWeights, notify: Notify
) -> list[jax.Array]:
    """Returns nothing for a stage that has no drafter."""
    if not stage.draft or not tensors.draft:
        return []
    loader = WeightLoader(stage.draft.model, tensors.draft, stage.dtype)
    arrays = []
    for array in place_all(loader, stage.draft.own_weights.values(), stage.runtime.mesh):
        arrays.append(array)
        notify(Progress("loading the draft's weights", len(arrays), len(stage.draft.own_weights)))
    by_name = dict(zip(stage.weights, stage_weights, strict=True))
    return arrays + [by_name[name] for name in stage.draft.borrowed_weights]


def _describe_quantization(weight_format: WeightFormat, linear_backend: str, eight_bit: frozenset[str]) -> str | None:
    """`eight_bit` has the types that the hardware multiplies as they are."""
    kinds = {_describe_scheme(scheme, linear_backend, eight_bit) for scheme in weight_format.schemes.values()}
    if not kinds:
        return None
    return f"{weight_format.quantization}, {'; '.join(sorted(kinds))}"


def _describe_kv_quantization(model: ModelConfig) -> str | None:
    if not model.kv_format.fp8:
        return None
    num_scaled = len(model.kv_format.scales)
    if not num_scaled:
        return "fp8 with scales of 1, since the checkpoint has none"
    return f"fp8 with the checkpoint's scales, in {num_scaled} of {len(model.spec.attention_layers())} layers"


def _describe_scheme(scheme: QuantScheme, linear_backend: str, eight_bit: frozenset[str]) -> str:
    weights = f"fp{scheme.bits}" if scheme.floating else f"{scheme.bits}-bit"
    if scheme.of_experts:
        weights = f"experts in {weights}"
    if scheme.block_rows > 1:
        weights += f" in blocks of {scheme.block_rows} x {scheme.group_size}"
    elif scheme.group_size:
        weights += f" in groups of {scheme.group_size}"
    if scheme.packed:
        backend = "xla" if linear_backend == "native" else linear_backend  # The native kernel takes no packed weights.
        return f"{weights} with the {backend} matmul"
    weight_dtype = "float8_e4m3fn" if scheme.floating else "int8"
    if scheme.quantizes_activations and weight_dtype in eight_bit:
        return f"{weights} with 8-bit matmuls"
    return f"{weights} with unquantised activations"
