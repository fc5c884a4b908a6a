"""Works out from the settings which devices and hosts run which layers, and in which type."""

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.models.model_config import ModelConfig
from jaxserve_sharding.gpus import GPUS_PER_HOST
from jaxserve_sharding.stages import Stage, plan_stages


def gpu_dtype(requested: str, checkpoint_dtype: str, major: int) -> str:
    """Resolves --dtype for a GPU of this major compute capability."""
    if requested == "bfloat16" and major < 8:
        raise StartupError(f"a GPU of compute capability {major} has no bfloat16", "--dtype float16")
    if requested != "auto":
        return requested
    return "float16" if major < 8 or checkpoint_dtype == "float16" else "bfloat16"


def too_few_gpus(config: Config, num_visible: int) -> StartupError:
    tp = config.tensor_parallel_size
    pp = config.pipeline_parallel_size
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
    if config.nnodes == 1 and fills_hosts and stages_align:
        return config.devices // GPUS_PER_HOST
    return config.nnodes


def stages_of(config: Config, model: ModelConfig) -> list[Stage]:
    num_layers = len(model.spec.layers)
    pp = config.pipeline_parallel_size
    if pp > num_layers:
        problem = f"--pipeline-parallel-size is {pp}, but the model has only {num_layers} layers"
        raise StartupError(problem, f"--pipeline-parallel-size {num_layers} or less")
    return plan_stages(num_layers, config.tensor_parallel_size, pp, config.nnodes)
