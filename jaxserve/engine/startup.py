"""Brings an engine from settings to ready, telling the front end of each stage."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax

from jaxserve.checkpoint.held_files import HeldFiles
from jaxserve.checkpoint.loader import Loader
from jaxserve.checkpoint.open import open_tensors
from jaxserve.checkpoint.tensors import Dummy
from jaxserve.checkpoint.verified import VerifiedTensors
from jaxserve.config.settings import flag
from jaxserve.engine.core import EngineCore
from jaxserve.engine.devices import open as devices
from jaxserve.engine.devices import self_test
from jaxserve.engine.devices.backends import choose_kernels
from jaxserve.engine.multihost import jax_distributed
from jaxserve.engine.multihost.peers import Peers
from jaxserve.engine.runner.executables import Executables
from jaxserve.engine.runner.model_runner import ModelRunner, empty_state
from jaxserve.engine.runner.pipeline import Pipeline
from jaxserve.engine.runner.programs import Programs, temp_bytes
from jaxserve.engine.runner.stage_transfer import StageTransfer
from jaxserve.engine.runner.xla_options import compiler_options
from jaxserve.engine.scheduler.scheduler import Scheduler
from jaxserve.engine.warm_up import warm_up
from jaxserve.ipc.messages import FromEngine, Notice, Progress, Ready, Start
from jaxserve.layers.linear import Runtime
from jaxserve.models.spec import ModelConfig
from jaxserve.models.weights import checkpoint_shapes
from jaxserve.planning import advice, memory
from jaxserve.planning.limits import Limits
from jaxserve_sharding.mesh import stage_mesh

Notify = Callable[[FromEngine], None]


def start_engine(
    start: Start, notify: Notify, peers: Peers | None = None, descriptors: Sequence[int] = ()
) -> tuple[EngineCore, Ready]:
    """Whatever a host could find out for itself, and find differently, the hosts settle together.

    `descriptors` are those of `start.files`.
    """
    config, model, peers = start.config, start.model_config, peers or Peers(None, notify)
    stages = memory.stages_of(config, model)
    if start.group:
        jax_distributed.join(start.group, config)
    mesh, target, dtype = devices.open_mesh(config, model.dtype, notify)
    dtype, gpu, options = peers.gather(dtype)[0], target.capability is not None, compiler_options(config)
    abilities = peers.gather((target.no_native, target.matrix_unit))
    target = target._replace(no_native=max(why or "" for why, _ in abilities) or None, matrix_unit=abilities[0][1])
    meshes = [stage_mesh(mesh, stage) for stage in stages]
    for each in meshes:
        if each.size > 1 and each.local_devices:
            self_test.check_all_reduce(each, dtype, options, notify)
    if start.group:
        peers.wait_for_all()
        self_test.report_bandwidth(mesh, config, options, notify)

    chosen = choose_kernels(config, model, dtype, target, start.disabled_kernels, notify)
    kernels = chosen.load(target, dtype)

    for name in ("enforce_eager", "disable_custom_all_reduce"):
        if getattr(config, name) and not gpu:
            notify(Notice(f"{flag(name)} has nothing to do on a CPU: it is about how XLA drives a GPU"))

    def programs(limits: Limits) -> list[Programs]:
        runtimes = (Runtime(each, *kernels) for each in meshes)
        return [Programs(model, *each, limits, dtype, options) for each in zip(stages, runtimes, strict=True)]

    def measure(limits: Limits) -> int:
        if start.working_bytes:
            return start.working_bytes
        own = max(
            temp_bytes(each.compile() for each in trial.lower_largest()) + trial.state_bytes
            for trial in filter(_is_local, programs(limits))
        )
        return max(peers.gather(own)) + memory.spare_bytes(config, model, dtype, limits)

    notify(Progress("sizing the KV pool"))
    usable = min(peers.gather(min(devices.usable_bytes(each, config.devices_a_host) for each in mesh.local_devices)))
    limits, budgets = advice.plan_limits(config, model, dtype, gpu=gpu, usable=usable, measure=measure)
    if limits.max_length < (config.max_model_len or model.max_length):
        text = f"requests are limited to {limits.max_length} tokens, all that the KV pool holds"
        notify(Notice(f"{text}; the model allows {model.max_length} (see --kv-cache-memory-bytes)", warning=True))

    tensors = _open_weights(start, descriptors, dtype)
    pipeline = _make_pipeline(programs(limits), Loader(model, tensors, dtype), notify, fast_restart=start.fast_restart)
    checksum = tensors.verify() if isinstance(tensors, VerifiedTensors) else None
    peers.wait_for_all()
    notify(Progress("running the first steps", deadline=max(config.step_timeout, 300)))
    warm_up(pipeline, limits, adapter_slots=model.adapter_slots)
    peers.wait_for_all()
    for runner in pipeline.runners if start.fast_restart else ():
        runner.executables.load_rest()
    ready = Ready(
        device=mesh.local_devices[0].device_kind,
        devices=mesh.size,
        dtype=dtype,
        attention_backend=chosen.attention,
        quantization=_describe_quantization(model, chosen.linear, kernels[2].eight_bit),
        disabled_kernels=chosen.disabled_kernels,
        max_length=limits.max_length,
        slots=limits.slots,
        kv_tokens=limits.pages * limits.page_size,
        weight_bytes=max(budget.weights for budget in budgets),
        working_bytes=budgets[0].working,
        kv_bytes=limits.pages * max(budget.page for budget in budgets),
        checksum=checksum,
    )
    scheduler = Scheduler(
        limits,
        prefix_caching=config.enable_prefix_caching,
        stages=len(stages),
        adapter_slots=model.adapter_slots,
        speculation=config.speculative_config,
    )
    return EngineCore(scheduler, pipeline, peers.relay), ready


def _open_weights(start: Start, descriptors: Sequence[int], dtype: str) -> Dummy | VerifiedTensors:
    if start.config.load_format == "dummy":
        return Dummy(checkpoint_shapes(start.model_config), dtype)
    folder = Path(start.folder)
    files = HeldFiles(folder, start.files, descriptors) if start.files else open_tensors(folder).files
    return VerifiedTensors(files, start.checksum)


def _describe_quantization(model: ModelConfig, backend: str, eight_bit: frozenset[str]) -> str | None:
    kinds = set()
    for _, scheme in model.schemes:
        narrow = scheme.activations and not scheme.packed and ("float8_e4m3fn" if scheme.fp8 else "int8") in eight_bit
        weights = "fp8" if scheme.fp8 else f"{scheme.bits}-bit"
        groups = f" in groups of {scheme.group}" if scheme.group else ""
        products = (
            f"the {'xla' if backend == 'native' else backend} product"
            if scheme.packed
            else "8-bit products"
            if narrow
            else "unquantised activations"
        )
        kinds.add(f"{weights}{groups} with {products}")
    return f"{model.quantization}, {'; '.join(sorted(kinds))}" if kinds else None


def _is_local(programs: Programs) -> bool:
    return bool(programs.runtime.mesh.local_devices)


def _make_pipeline(stages: list[Programs], loader: Loader, notify: Notify, *, fast_restart: bool) -> Pipeline:
    own = [*filter(_is_local, stages)]

    def progress(index: int, done: int, total: int) -> None:
        stage = f" stage {stages.index(own[index]) + 1} of {len(stages)}" if len(stages) > 1 else ""
        notify(Progress(f"compiling{stage}", done, total))

    if fast_restart:
        thread = ThreadPoolExecutor(1)
        cached = [thread.submit(Executables, each, lambda *_: None, all_buckets=False) for each in own]
    weights = _load_weights(own, loader, notify)
    if fast_restart:
        states = [*map(empty_state, own)]
        notify(Progress("compiling"))
        executables = [each.result() for each in cached]
    else:
        executables = []
        for index, each in enumerate(own):
            progress(index, 0, 0)
            executables.append(Executables(each, partial(progress, index)))
        # The pools come last, because a GPU's compiler borrows memory to time its candidates.
        states = [*map(empty_state, own)]
    first, last = stages.index(own[0]), stages.index(own[-1])
    inlet = StageTransfer(stages[first - 1], own[0]) if own[0].stage.receives_across else None
    outlet = StageTransfer(own[-1], stages[last + 1]) if own[-1].stage.sends_across else None
    runners = [ModelRunner(*each, loader.order) for each in zip(own, executables, weights, states, strict=True)]
    final = runners.pop() if own[-1].stage.last else None
    return Pipeline(own[0].limits, runners, final, inlet, outlet)


def _load_weights(stages: list[Programs], loader: Loader, notify: Notify) -> list[list[jax.Array]]:
    weights: list[list[jax.Array]] = []
    for programs in stages:
        weights.append([])
        for weight in programs.listed.values():
            notify(Progress("loading weights", sum(map(len, weights)), sum(len(each.listed) for each in stages)))
            weights[-1].append(loader.place(weight, programs.runtime.mesh))
    return weights
