"""The options with which XLA compiles the engine's programs for a GPU."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxserve.config.settings import Config
from jaxserve.models.model_config import ModelConfig
from jaxserve_sharding.gpus import GpuTuning

_CUDA_GRAPH_KINDS = "xla_gpu_enable_command_buffer"  # XLA's name for a CUDA graph is a command buffer.


def compiler_options(config: Config) -> dict[str, Any]:
    """These are not put in XLA_FLAGS, which reach every program, and where an unknown name ends the process."""
    if config.device == "cpu":
        return {}
    # A GPU that the KV cache fills looks short of memory to XLA, which would recompute values to save some.
    options: dict[str, Any] = {"xla_disable_hlo_passes": "rematerialization"}
    if config.enforce_eager:
        options[_CUDA_GRAPH_KINDS] = ""
    if config.disable_custom_all_reduce:
        options["xla_gpu_unsupported_use_all_reduce_one_shot_kernel"] = False
        if jax.__version_info__ >= (0, 11, 2):
            options["xla_gpu_experimental_use_collective_kernels"] = ""
    return options


def matmul_options(tuning: GpuTuning, model: ModelConfig) -> dict[str, Any]:
    """Returns the options that choose between Triton's matmuls and cuBLASLt's on a GPU.

    Only Triton can widen 8-bit weights as it reads them. Without it, XLA would write a 16-bit copy in every step.
    """
    has_eight_bit_weights = any(not scheme.packed for scheme in model.schemes_with_draft())
    return {"xla_gpu_enable_triton_gemm": tuning.triton_matmuls or has_eight_bit_weights}


def with_loops(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns options that put a program's loops into its CUDA graph too.

    Outside a graph, the host would wait for the device in every iteration, and could not prepare the next step.
    """
    if not options or jax.__version_info__ < (0, 11, 2):
        return dict(options)
    # These are XLA's default kinds, and WHILE. An option replaces the list, whereas a flag could add to it.
    kinds = "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION,WHILE"
    if jax.__version_info__ >= (0, 12):
        kinds += ",COLLECTIVES_KERNEL"
    return {_CUDA_GRAPH_KINDS: kinds, **options}
