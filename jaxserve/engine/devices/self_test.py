"""Small computations with known results, which show that the devices work before a model depends on them."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxserve.config.settings import Config
from jaxserve.engine.devices import open as devices
from jaxserve.engine.devices.backends import KERNEL_DEADLINE, KernelFailed, choose_kernels
from jaxserve.engine.runner.xla_options import compiler_options
from jaxserve.errors import StartupError
from jaxserve.ipc.messages import FromEngine, Notice, Progress, SelfTest, SelfTestResult
from jaxserve.layers.decoder import attention_shapes
from jaxserve.models.spec import ModelConfig, Rope
from jaxserve_kernels import matmul
from jaxserve_kernels.attention import backends, check
from jaxserve_sharding.mesh import sharding

DEADLINE = 120.0  # For each trial. NCCL's first call finds the links between GPUs, which can take tens of seconds.

# XLA runs all-reduces of up to 4 MiB with a kernel of its own, and larger ones through NCCL. A step has both kinds.
_ALL_REDUCE_WIDTHS = (2**12, 2**22)

# NCCL over TCP seldom passes 5 GB/s, and the slowest RDMA in GPU hosts, at 100 Gbit/s, gives about 11.
RDMA_GIGABYTES_A_SECOND = 8

_LLAMA_8B_LAYER = ModelConfig(
    vocab=128256,
    embed=4096,
    mlp=14336,
    heads=32,
    kv_heads=8,
    head_dim=128,
    windows=(None,),
    max_length=8192,
    norm_eps=1e-5,
    rope=Rope("default", 500000.0, 1.0, 8192),
    qkv_bias=False,
    output_bias=False,
    mlp_bias=False,
    qk_norm=False,
    tied_embeddings=False,
    dtype="bfloat16",
)

Notify = Callable[[FromEngine], None]


def check_all_reduce(mesh: Mesh, dtype: str, options: dict[str, Any], notify: Notify) -> None:
    """Every device must end up with the right sum. The numbers are small integers, which 16 bits hold exactly."""
    notify(Progress("checking the all-reduce", deadline=DEADLINE, collective=True))
    add_up, on_gpu = _add_up(mesh, dtype, options), devices.capability(mesh.local_devices[0]) is not None
    for width in _ALL_REDUCE_WIDTHS[: None if on_gpu else 1]:
        parts = np.random.default_rng(0).integers(1, 4, (mesh.size, width), np.int8)
        result = add_up(
            jax.make_array_from_callback(parts.shape, sharding(mesh, "mlp"), parts.astype(dtype).__getitem__)
        )
        expected = parts.sum(0)
        for shard in result.addressable_shards:
            if wrong := np.count_nonzero(np.asarray(shard.data, np.float32) != expected):
                raise RuntimeError(f"the all-reduce gave wrong sums on {shard.device}: {wrong} of {width}")


def report_bandwidth(mesh: Mesh, config: Config, options: dict[str, Any], notify: Notify) -> None:
    """Across the devices of all hosts. The figure is the bus bandwidth of nccl-tests, which compares with a link's."""
    notify(Progress("timing the all-reduce between hosts", deadline=DEADLINE, collective=True))
    on_gpu = devices.capability(mesh.local_devices[0]) is not None
    part, add_up = np.ones((1, 2**24 if on_gpu else 2**19), np.float32), _add_up(mesh, "float32", options)
    parts = jax.make_array_from_callback((mesh.size, part.size), sharding(mesh, "mlp"), lambda _: part)
    times = []
    for _ in range(4):
        start = time.perf_counter()
        result = add_up(parts).block_until_ready()
        times.append(time.perf_counter() - start)
    if np.any(np.asarray(result) != mesh.size):
        raise RuntimeError("the all-reduce gave wrong sums between the hosts")
    notify(judge_bandwidth(2 * (mesh.size - 1) / mesh.size * part.nbytes / min(times) / 1e9, config))


def judge_bandwidth(gigabytes_a_second: float, config: Config) -> Notice:
    text = f"the all-reduce between hosts runs at {gigabytes_a_second:.3g} GB/s"
    if gigabytes_a_second >= RDMA_GIGABYTES_A_SECOND:
        return Notice(text)
    if config.tensor_parallel_size <= config.devices_a_host:
        return Notice(f"{text}, which looks like plain TCP; only the stages' hidden states cross it", warning=True)
    rdma = (
        "give NCCL the RDMA devices (NCCL_DEBUG=INFO shows NET/IB or NET/Socket), or "
        if config.device == "cuda"
        else ""
    )
    fix = f"{rdma}keep each stage within a host with --pipeline-parallel-size, which needs far less"
    return Notice(f"{text}, which looks like plain TCP; {fix}", warning=True)


def _add_up(mesh: Mesh, dtype: str, options: dict[str, Any]) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda parts: parts.sum(0, dtype=dtype), out_shardings=sharding(mesh), compiler_options=options)


def check_product(mesh: Mesh, dtype: str, notify: Notify) -> None:
    """With the rows of a decode step and of a prefill, for which cuBLAS picks different kernels."""
    notify(Progress("checking a matrix product", deadline=DEADLINE))
    rng = np.random.default_rng(0)
    weight = rng.integers(-1, 2, (2048, 2048)).astype(np.float32)
    for rows in (8, 256):
        x = rng.integers(-1, 2, (rows, 2048)).astype(np.float32)
        for device in mesh.local_devices:
            left, right = jax.device_put((x.astype(dtype), weight.astype(dtype)), device)
            if not np.array_equal(matmul.on_gpu(left, right, np.float32), x @ weight.T):
                raise RuntimeError(f"a matrix product gave wrong results on {device}")


def run_self_test(order: SelfTest, notify: Notify) -> SelfTestResult:
    """Tries this host's devices alone. With no model, the kernels are tried at the shapes of Llama-3.1-8B."""
    config = order.config
    model = order.model_config or _LLAMA_8B_LAYER
    layout = {"tensor_parallel_size": config.devices_a_host, "pipeline_parallel_size": 1, "nnodes": 1, "node_rank": 0}
    alone = dataclasses.replace(config, **layout)  # type: ignore[arg-type]
    mesh, target, dtype = devices.open_mesh(alone, model.dtype, notify)
    check_product(mesh, dtype, notify)
    trials = {"product": f"a matrix product is right in {dtype} on {mesh.size} x {mesh.devices.flat[0].device_kind}"}
    if mesh.size > 1:
        check_all_reduce(mesh, dtype, compiler_options(config), notify)
        trials["collective"] = f"an all-reduce across {mesh.size} devices gives the right sums"
    return SelfTestResult(trials | _check_kernels(config, model, dtype, target, notify))


def _check_kernels(
    config: Config, model: ModelConfig, dtype: str, target: backends.Target, notify: Notify
) -> dict[str, str]:
    """Chooses and checks the kernels with the function that a server uses, so that both refuse the same settings."""
    notices: list[str] = []

    def keep_notices(message: Notice | Progress) -> None:
        if isinstance(message, Notice):
            notices.append(message.text)
        else:
            notify(message)

    try:
        chosen = choose_kernels(config, model, dtype, target, {}, keep_notices)
    except KernelFailed as failure:
        raise StartupError(f"the {failure.kernel} kernel failed its check: {failure.problem}", failure.fix) from None

    if chosen.attention != "native":  # The others were compared with XLA's attention at most, and not with NumPy.
        notify(Progress("checking the attention kernel", kernel=chosen.attention, deadline=KERNEL_DEADLINE))
        attention = backends.load(chosen.attention, target._replace(cores=check.CORES))
        shapes = attention_shapes(model, config.tensor_parallel_size, config.block_size, dtype)
        if fault := check.disagreement(attention, None, shapes, model.windows[0]):
            raise RuntimeError(f"{chosen.attention} attention is wrong: {fault}")

    trials = {"kernel": "; ".join([f"{chosen.attention} attention matches NumPy", *notices])}
    if chosen.linear != "xla":
        trials["linear"] = f"the {chosen.linear} linear kernel matches NumPy"
    return trials
