"""Brings an engine from settings to ready, telling the front end of each stage."""

from collections.abc import Callable
from pathlib import Path

from jaxserve.checkpoint import loader
from jaxserve.checkpoint.tensors import Dummy, Safetensors, Tensors
from jaxserve.config import flag
from jaxserve.engine import devices, sizing
from jaxserve.engine.batch import Limits
from jaxserve.engine.kernel_choice import choose_attention
from jaxserve.engine.loop import Engine
from jaxserve.engine.programs import Programs, compiler_options
from jaxserve.engine.runner import Runner
from jaxserve.engine.scheduler import Scheduler
from jaxserve.errors import StartupError
from jaxserve.messages import FromEngine, Notice, Progress, Ready, Start
from jaxserve.models.llama import Runtime
from jaxserve.models.weights import list_weights, published_shapes
from jaxserve_kernels import matmul
from jaxserve_kernels.attention import backends
from jaxserve_kernels.attention.paged import Shapes
from jaxserve_sharding.mesh import make_mesh
from jaxserve_sharding.padding import HeadSplit


def start_engine(start: Start, tell: Callable[[FromEngine], None]) -> tuple[Engine, Ready]:
    config, model = start.config, start.architecture
    if config.attention_backend == "pallas-interpret" and config.tensor_parallel_size > 1:
        raise StartupError("Mosaic's interpreter runs on one device only", "--tensor-parallel-size 1")

    tell(Progress("opening the devices"))
    mesh = make_mesh(devices.open_devices(config.device, config.tensor_parallel_size))
    device = mesh.devices.flat[0]
    capability = devices.capability(device)
    gpu = capability is not None
    dtype = devices.choose_dtype(config.dtype, model.dtype, capability, tell)

    split = HeadSplit.best(model.heads, model.kv_heads, mesh.size)
    shapes = Shapes(split.local_kv_heads, split.group, model.head_dim, config.block_size, dtype)
    backend, set_aside = choose_attention(
        config.attention_backend, shapes, set(model.windows), capability, start.set_aside, tell
    )
    runtime = Runtime(mesh, matmul.on_gpu if gpu else matmul.on_cpu, backends.load(backend, gpu=gpu))

    options = compiler_options(
        gpu=gpu, graphs=not config.enforce_eager, own_all_reduce=not config.disable_custom_all_reduce
    )
    for name in ("enforce_eager", "disable_custom_all_reduce"):
        if getattr(config, name) and not gpu:
            tell(Notice(f"{flag(name)} has nothing to do on a CPU: it is about how XLA drives a GPU"))

    def programs(limits: Limits) -> Programs:
        return Programs(model, runtime, limits, dtype, options)

    tell(Progress("sizing the KV pool"))
    usable = devices.usable_bytes(device, mesh.size)
    limits, budget = sizing.plan_limits(
        config, model, dtype, gpu=gpu, usable=usable, measure=lambda limits: sizing.working_bytes(programs(limits))
    )
    if limits.max_length < (config.max_model_len or model.max_length):
        text = f"requests are limited to {limits.max_length} tokens, all that the KV pool holds"
        tell(Notice(f"{text}; the model allows {model.max_length} (see --kv-cache-memory-bytes)", warning=True))

    dummy = config.load_format == "dummy"
    tensors: Tensors = Dummy(published_shapes(model), dtype) if dummy else Safetensors(Path(start.folder))
    listed, weights = list_weights(model, mesh.size), []
    for done, weight in enumerate(listed.values()):
        tell(Progress("loading weights", done, len(listed)))
        weights.append(loader.place(weight, tensors, mesh, dtype))

    tell(Progress("compiling"))
    runner = Runner(programs(limits), weights, lambda done, total: tell(Progress("compiling", done, total)))
    ready = Ready(
        device=device.device_kind,
        devices=mesh.size,
        dtype=dtype,
        attention_backend=backend,
        set_aside=set_aside,
        max_length=limits.max_length,
        kv_tokens=limits.pages * limits.page_size,
        weight_bytes=budget.weights,
        kv_bytes=limits.pages * budget.page,
    )
    return Engine(Scheduler(limits, prefix_caching=config.enable_prefix_caching), runner), ready
