"""Brings an engine from settings to ready, telling the front end of each stage."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from jaxserve.checkpoint import loader
from jaxserve.checkpoint.tensors import Dummy, Safetensors, Tensors
from jaxserve.config import flag
from jaxserve.engine import devices, sizing, trials
from jaxserve.engine.batch import Limits
from jaxserve.engine.executables import Executables
from jaxserve.engine.kernel_choice import choose_attention
from jaxserve.engine.loop import Engine
from jaxserve.engine.programs import Programs, compiler_options, temp_bytes
from jaxserve.engine.runner import Runner, empty_state
from jaxserve.engine.scheduler import Scheduler
from jaxserve.messages import FromEngine, Notice, Progress, Ready, Start
from jaxserve.models.llama import Runtime, attention_shapes
from jaxserve.models.weights import list_weights, published_shapes
from jaxserve_kernels import matmul
from jaxserve_kernels.attention import backends


def start_engine(start: Start, tell: Callable[[FromEngine], None]) -> tuple[Engine, Ready]:
    config, model = start.config, start.architecture
    mesh, target, dtype = devices.open_mesh(config, model.dtype, tell)
    device, gpu, options = mesh.devices.flat[0], target.capability is not None, compiler_options(config)
    if mesh.size > 1:
        trials.check_all_reduce(mesh, dtype, options, tell)

    shapes = attention_shapes(model, mesh.size, config.block_size, dtype)
    backend, set_aside = choose_attention(
        config.attention_backend, shapes, set(model.windows), target, start.set_aside, tell
    )
    runtime = Runtime(mesh, matmul.on_gpu if gpu else matmul.on_cpu, backends.load(backend, target))

    for name in ("enforce_eager", "disable_custom_all_reduce"):
        if getattr(config, name) and not gpu:
            tell(Notice(f"{flag(name)} has nothing to do on a CPU: it is about how XLA drives a GPU"))

    def programs(limits: Limits) -> Programs:
        return Programs(model, runtime, limits, dtype, options)

    def measure(limits: Limits) -> int:
        if start.working_bytes:
            return start.working_bytes
        trial = programs(limits)
        return temp_bytes(each.compile() for each in trial.lower_largest()) + trial.state_bytes + sizing.GPU_HEADROOM

    tell(Progress("sizing the KV pool"))
    usable = devices.usable_bytes(device, mesh.size)
    limits, budget = sizing.plan_limits(config, model, dtype, gpu=gpu, usable=usable, measure=measure)
    if limits.max_length < (config.max_model_len or model.max_length):
        text = f"requests are limited to {limits.max_length} tokens, all that the KV pool holds"
        tell(Notice(f"{text}; the model allows {model.max_length} (see --kv-cache-memory-bytes)", warning=True))

    dummy = config.load_format == "dummy"
    tensors: Tensors = Dummy(published_shapes(model), dtype) if dummy else Safetensors(Path(start.folder))
    runner = _make_runner(programs(limits), tensors, dtype, tell, hurry=start.hurry)
    tell(Progress("running the first steps", deadline=max(config.step_timeout, 300)))
    runner.warm_up()
    if start.hurry:
        runner.executables.load_rest()
    ready = Ready(
        device=device.device_kind,
        devices=mesh.size,
        dtype=dtype,
        attention_backend=backend,
        set_aside=set_aside,
        max_length=limits.max_length,
        slots=limits.slots,
        kv_tokens=limits.pages * limits.page_size,
        weight_bytes=budget.weights,
        working_bytes=budget.working,
        kv_bytes=limits.pages * budget.page,
    )
    return Engine(Scheduler(limits, prefix_caching=config.enable_prefix_caching), runner), ready


def _make_runner(
    programs: Programs, tensors: Tensors, dtype: str, tell: Callable[[FromEngine], None], *, hurry: bool
) -> Runner:
    def load_weights() -> list[jax.Array]:
        mesh, weights = programs.runtime.mesh, []
        listed = list_weights(programs.model, mesh.size)
        for done, weight in enumerate(listed.values()):
            tell(Progress("loading weights", done, len(listed)))
            weights.append(loader.place(weight, tensors, mesh, dtype))
        return weights

    if hurry:
        cached = ThreadPoolExecutor(1).submit(Executables, programs, lambda *_: None, all_buckets=False)
        weights, state = load_weights(), empty_state(programs)
        tell(Progress("compiling"))
        return Runner(programs.limits, cached.result(), weights, state)
    weights = load_weights()
    tell(Progress("compiling"))
    executables = Executables(programs, lambda done, total: tell(Progress("compiling", done, total)))
    # The pools come last, because a GPU's compiler borrows memory to time its candidates.
    return Runner(programs.limits, executables, weights, empty_state(programs))
