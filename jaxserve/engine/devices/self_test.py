"""The part of `jaxserve doctor` that runs on the devices: small computations with known results."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from jaxserve.config.settings import Config
from jaxserve.engine.devices import collectives
from jaxserve.engine.devices.backends import KERNEL_DEADLINE, KernelFailed, choose_backends
from jaxserve.engine.devices.open import Notify, open_mesh
from jaxserve.engine.runner.programs.xla_options import compiler_options
from jaxserve.errors import StartupError
from jaxserve.ipc.messages import Notice, Progress, SelfTest, SelfTestResult
from jaxserve.layers.runtime import kernel_shapes
from jaxserve.models.hf_config import ConfigJson
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.registry import build_spec
from jaxserve_kernels import matmul
from jaxserve_kernels.attention import backends as attention_backends
from jaxserve_kernels.attention import check as attention_check
from jaxserve_kernels.delta_net import backends as delta_net_backends
from jaxserve_kernels.delta_net import check as delta_net_check
from jaxserve_kernels.target import KernelTarget

_MATMUL_DEADLINE = 120.0

# With no model given, the kernels are tested at the shapes of Llama-3.1-8B.
_DEFAULT_MODEL = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def default_model() -> ModelConfig:
    return ModelConfig(build_spec(ConfigJson(Path("config.json"), _DEFAULT_MODEL)))


def run_self_test(request: SelfTest, notify: Notify) -> SelfTestResult:
    """Tests this host's devices alone."""
    config = request.config
    model = request.model_config or default_model()
    one_host = dataclasses.replace(
        config, tensor_parallel_size=config.devices_per_host, pipeline_parallel_size=1, nnodes=1, node_rank=0
    )
    mesh, target, dtype = open_mesh(one_host, model.spec, notify)

    _check_matmul(mesh, dtype, notify)
    # The key is a check's name in `doctor --json`.
    results = {"product": f"a matmul is right in {dtype} on {mesh.size} x {mesh.devices.flat[0].device_kind}"}
    if mesh.size > 1:
        collectives.check_all_reduce(mesh, dtype, compiler_options(config), notify)
        results["collective"] = f"an all-reduce across {mesh.size} devices gives the right sums"
    results |= _check_kernels(config, model, dtype, target, notify)
    return SelfTestResult(results)


def _check_matmul(mesh: Mesh, dtype: str, notify: Notify) -> None:
    """Uses the rows of a decode step and of a prefill, for which cuBLAS picks different kernels."""
    notify(Progress("checking a matmul", deadline=_MATMUL_DEADLINE))
    rng = np.random.default_rng(0)
    weight = rng.integers(-1, 2, (2048, 2048)).astype(np.float32)
    for num_rows in (8, 256):
        x = rng.integers(-1, 2, (num_rows, 2048)).astype(np.float32)
        for device in mesh.local_devices:
            x_on_device, weight_on_device = jax.device_put((x.astype(dtype), weight.astype(dtype)), device)
            if not np.array_equal(matmul.on_gpu(x_on_device, weight_on_device, np.float32), x @ weight.T):
                raise RuntimeError(f"a matmul gave wrong results on {device}")


def _check_kernels(
    config: Config, model: ModelConfig, dtype: str, target: KernelTarget, notify: Notify
) -> dict[str, str]:
    """Chooses and tests the kernels as a server does, so that both refuse the same settings."""
    notices: list[str] = []

    def keep_notices(message: Notice | Progress) -> None:
        if isinstance(message, Notice):
            notices.append(message.text)
        else:
            notify(message)

    try:
        chosen = choose_backends(config, model, dtype, target, {}, keep_notices)
    except KernelFailed as failure:
        raise StartupError(f"the {failure.kernel} kernel failed its check: {failure.problem}", failure.fix) from None

    for shape, backend in chosen.attention.items():
        if backend == "xla":  # A server does not test this one, since nothing could take its place.
            notify(Progress("checking the attention kernel", kernel=backend, deadline=KERNEL_DEADLINE))
            shapes = kernel_shapes(shape, config.block_size, dtype, in_fp8=model.kv_format.fp8)
            fault = attention_check.disagreement(attention_backends.load(backend, target), shapes, shape.window)
            if fault:
                raise RuntimeError(f"xla attention is wrong: {fault}")
    for state_shape, backend in chosen.delta_net.items():
        if backend == "xla":
            notify(Progress("checking the delta-net kernel", kernel=backend, deadline=KERNEL_DEADLINE))
            fault = delta_net_check.disagreement(delta_net_backends.load(backend, target), state_shape, dtype)
            if fault:
                raise RuntimeError(f"xla delta-net is wrong: {fault}")

    verdict = "attention and delta-net match NumPy" if chosen.delta_net else "attention matches NumPy"
    results = {"kernel": "; ".join([f"{chosen.attention_names} {verdict}", *notices])}
    if chosen.linear != "xla":
        results["linear"] = f"the {chosen.linear} linear kernel matches NumPy"
    return results
