"""Small computations with known results, which show that the devices work before a model depends on them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxserve.engine import devices
from jaxserve.engine.kernel_choice import KERNEL_DEADLINE, cannot_serve
from jaxserve.engine.programs import compiler_options
from jaxserve.messages import Examine, FromEngine, Passed, Progress
from jaxserve.models.llama import attention_shapes
from jaxserve_kernels import matmul
from jaxserve_kernels.attention import backends, check
from jaxserve_kernels.attention.paged import Shapes
from jaxserve_sharding.mesh import sharding

DEADLINE = 120.0  # For each trial. NCCL's first call finds the links between GPUs, which can take tens of seconds.

# XLA runs all-reduces of up to 4 MiB with a kernel of its own, and larger ones through NCCL. A step has both kinds.
_ALL_REDUCE_WIDTHS = (2**12, 2**22)

Tell = Callable[[FromEngine], None]


def check_all_reduce(mesh: Mesh, dtype: str, options: dict[str, Any], tell: Tell) -> None:
    """Every device must end up with the right sum. The numbers are small integers, which 16 bits hold exactly."""
    tell(Progress("checking the all-reduce", deadline=DEADLINE))
    add_up = jax.jit(lambda parts: parts.sum(0, dtype=dtype), out_shardings=sharding(mesh), compiler_options=options)
    on_gpu = devices.capability(mesh.devices.flat[0]) is not None
    for width in _ALL_REDUCE_WIDTHS[: None if on_gpu else 1]:
        parts = np.random.default_rng(0).integers(1, 4, (mesh.size, width), np.int8)
        result = add_up(jax.device_put(parts.astype(dtype), sharding(mesh, "mlp")))
        expected = parts.sum(0)
        for shard in result.addressable_shards:
            if wrong := np.count_nonzero(np.asarray(shard.data, np.float32) != expected):
                raise RuntimeError(f"the all-reduce gave wrong sums on {shard.device}: {wrong} of {width}")


def check_product(mesh: Mesh, dtype: str, tell: Tell) -> None:
    """With the rows of a decode step and of a prefill, for which cuBLAS picks different kernels."""
    tell(Progress("checking a matrix product", deadline=DEADLINE))
    rng = np.random.default_rng(0)
    weight = rng.integers(-1, 2, (2048, 2048)).astype(np.float32)
    for rows in (8, 256):
        x = rng.integers(-1, 2, (rows, 2048)).astype(np.float32)
        for device in mesh.local_devices:
            left, right = jax.device_put((x.astype(dtype), weight.astype(dtype)), device)
            if not np.array_equal(matmul.on_gpu(left, right, np.float32), x @ weight.T):
                raise RuntimeError(f"a matrix product gave wrong results on {device}")


def examine(order: Examine, tell: Tell) -> Passed:
    """With no model, the kernel is tried at the shapes of Llama-3.1-8B."""
    config, model = order.config, order.architecture
    mesh, target, dtype = devices.open_mesh(config, model.dtype if model else "bfloat16", tell)
    gpu = target.capability is not None
    check_product(mesh, dtype, tell)
    trials = {"product": f"right in {dtype} on {mesh.size} x {mesh.devices.flat[0].device_kind}"}
    if mesh.size > 1:
        check_all_reduce(mesh, dtype, compiler_options(config), tell)
        trials["collective"] = f"an all-reduce across {mesh.size} devices gives the right sums"

    shapes = (
        attention_shapes(model, mesh.size, config.block_size, dtype)
        if model
        else Shapes(8, 4, 128, config.block_size, dtype)
    )
    name = "pallas" if config.attention_backend == "auto" else config.attention_backend
    obstacle = backends.obstacle(name, shapes, target.capability)
    if obstacle and config.attention_backend != "auto":
        raise cannot_serve(name, obstacle)
    name = "xla" if obstacle else name
    tell(Progress("checking the attention kernel", kernel=name, deadline=KERNEL_DEADLINE))
    candidate = backends.load(name, target._replace(cores=check.CORES))
    if fault := check.disagreement(candidate, None, shapes, model.windows[0] if model else None):
        raise RuntimeError(f"{name} attention is wrong: {fault}")
    why = f" (pallas does not apply: {obstacle})" if obstacle and gpu else ""
    return Passed(trials | {"kernel": f"{name} attention matches NumPy{why}"})
