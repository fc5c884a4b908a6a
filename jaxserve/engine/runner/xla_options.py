"""What XLA is told when it compiles the engine's programs for a GPU."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxserve.config.settings import Config

_GRAPHS = "xla_gpu_enable_command_buffer"


def compiler_options(config: Config) -> dict[str, Any]:
    """Options, not XLA_FLAGS: those would reach every program, and a name that XLA does not know ends the process."""
    if config.device == "cpu":
        return {}
    # A GPU that the KV pool fills looks short of memory to XLA, which would recompute values to save some.
    options: dict[str, Any] = {"xla_disable_hlo_passes": "rematerialization"}
    if config.enforce_eager:
        options[_GRAPHS] = ""
    if config.disable_custom_all_reduce:
        options["xla_gpu_unsupported_use_all_reduce_one_shot_kernel"] = False
        if jax.__version_info__ >= (0, 11, 2):
            options["xla_gpu_experimental_use_collective_kernels"] = ""
    return options


def with_loops(options: Mapping[str, Any]) -> dict[str, Any]:
    """Puts a program's loops into its CUDA graph too.

    Outside one, the host would wait for the device at every turn, and could not prepare the next step meanwhile.
    """
    if not options or jax.__version_info__ < (0, 11, 2):
        return dict(options)
    # XLA's default kinds, and WHILE. An option replaces the list, where a flag could add to it.
    kinds = "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION,WHILE"
    return {_GRAPHS: f"{kinds},COLLECTIVES_KERNEL" if jax.__version_info__ >= (0, 12) else kinds, **options}
