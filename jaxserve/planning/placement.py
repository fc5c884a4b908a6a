"""Works out from the settings which devices and hosts run which layers, and in which type."""

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.spec import ModelSpec
from jaxserve_sharding.gpus import GPUS_PER_HOST
from jaxserve_sharding.padding import ceil_div
from jaxserve_sharding.stages import Stage, plan_stages


def check_gpu_dtype(requested: str, major: int) -> None:
    if requested == "bfloat16" and major < 8:
        raise StartupError(f"a GPU of compute capability {major} has no bfloat16", "--dtype float16")


def gpu_dtype(requested: str, spec: ModelSpec, major: int) -> str:
    """Resolves --dtype for a GPU of this major compute capability."""
    check_gpu_dtype(requested, major)
    if requested != "auto":
        return requested
    if major < 8:
        return "float32" if spec.overflows_float16 else "float16"
    return "float16" if spec.dtype == "float16" else "bfloat16"


def too_few_gpus(config: Config, num_visible: int) -> StartupError:
    tp = config.tensor_parallel_size
    pp = config.pipeline_parallel_size
    dp = config.data_parallel_size
    if dp > 1:
        problem = f"-dp {dp} -tp {tp} -pp {pp} takes {config.devices_of_all_replicas} GPUs"
        most_replicas = num_visible // config.devices
        fix = f"--data-parallel-size {most_replicas}" if most_replicas else "a smaller -dp, and a smaller -tp or -pp"
        return StartupError(f"{problem}, but only {num_visible} are visible", f"{fix}, or check CUDA_VISIBLE_DEVICES")
    if pp == 1 and config.nnodes == 1:
        problem = f"--tensor-parallel-size is {tp}"
        fix = f"--tensor-parallel-size {num_visible}"
    else:
        problem = f"-tp {tp} -pp {pp} --nnodes {config.nnodes} takes {config.devices_per_host} GPUs a host"
        fix = "a smaller --tensor-parallel-size or --pipeline-parallel-size"
    fix += ", or --nnodes for more hosts, or check CUDA_VISIBLE_DEVICES"
    return StartupError(f"{problem}, but only {num_visible} GPUs are visible", fix)


def hosts_of(config: Config) -> int:
    """Returns the number of hosts that a plan assumes. Without --nnodes, they are of the usual size."""
    tp = config.tensor_parallel_size
    fills_hosts = config.devices % GPUS_PER_HOST == 0
    stages_align = tp % GPUS_PER_HOST == 0 or GPUS_PER_HOST % tp == 0
    if config.nnodes == 1 and config.data_parallel_size == 1 and fills_hosts and stages_align:
        return config.devices // GPUS_PER_HOST
    return config.nnodes


def stages_of(config: Config, model: ModelConfig) -> list[Stage]:
    num_layers = len(model.spec.layers)
    pp = config.pipeline_parallel_size
    if pp > num_layers:
        problem = f"--pipeline-parallel-size is {pp}, but the model has only {num_layers} layers"
        raise StartupError(problem, f"--pipeline-parallel-size {num_layers} or less")
    if pp > model.spec.max_stages:
        problem = (
            f"--pipeline-parallel-size is {pp}, but per-layer embeddings and shared KV need all layers in one stage"
        )
        raise StartupError(problem, f"--tensor-parallel-size {config.devices} in its place")
    return plan_stages(num_layers, config.tensor_parallel_size, pp, config.nnodes)


def describe_expert_layout(model: ModelConfig, tp: int) -> str | None:
    """Says how the experts are shared among a stage's devices, or returns None if there is nothing to say."""
    is_asked_for = model.weight_format.expert_parallel
    layers = model.spec.expert_layers()
    if not layers or tp == 1:
        reason = "the model has no experts" if not layers else "each stage has one device"
        return f"--enable-expert-parallel has nothing to do here: {reason}" if is_asked_for else None
    num_experts = layers[0].num_experts
    if not any(experts.is_expert_parallel(tp, model.weight_format) for experts in layers):
        return f"each device holds a part of each of a layer's {num_experts} experts"
    text = f"each device holds {ceil_div(num_experts, tp)} of a layer's {num_experts} experts whole"
    return text if is_asked_for else f"{text}, since {tp} equal parts of one would cut a quantisation block"


def describe_experts_of_replicas(config: Config, model: ModelConfig) -> str | None:
    """Says that replicas do not share out the experts, as vLLM's do. It returns None if there is nothing to say."""
    if config.data_parallel_size == 1 or not model.spec.expert_layers():
        return None
    num_gpus = config.data_parallel_size * config.tensor_parallel_size
    return f"each replica holds all of the experts; to spread them over {num_gpus} GPUs, use -tp {num_gpus} -ep, no -dp"
