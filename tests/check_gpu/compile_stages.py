"""Compiles the full-size programs of `scripts/check-gpu` for an absent H100, but for cuDNN's and the engine's."""

import itertools
from functools import partial

import jax
from jax.sharding import NamedSharding, PartitionSpec

from check_gpu.device import Device
from check_gpu.stages import attention, attention_speed, delta_net, experts, quantised
from jaxserve.engine.devices.aot_topology import absent_gpus
from jaxserve_kernels.attention import backends, check
from jaxserve_kernels.delta_net import backends as delta_net_backends
from jaxserve_kernels.grouped import backends as grouped
from jaxserve_kernels.quantised import backends as matmuls
from jaxserve_kernels.quantised.check import random_matrix
from jaxserve_kernels.target import KernelTarget
from jaxserve_sharding.gpus import GPUS

H100 = GPUS["h100"]
TARGET = KernelTarget(9, H100.cores, H100.tuning)


def programs():
    """Each as its name, its function, and its one argument."""
    for batch in attention.LLAMA_BATCHES + attention.OTHER_BATCHES + attention.NEWER_BATCHES:
        inputs = check.random_batch(batch.shapes, batch.spans, tokens=batch.tokens, rows=batch.rows)
        inputs = check.layer_arrays(*inputs, batch.shapes)
        for backend in ("pallas", "xla"):
            assert not backends.unsupported_reason(backend, batch.shapes, TARGET)
            loaded = backends.load(backend, TARGET._replace(max_drafts=batch.max_drafts))
            yield (
                f"{backend}: {batch.name}",
                lambda given, a=loaded, w=batch.window: check.run_layer(a, given, w),
                inputs,
            )
    for case in attention_speed.CASES + attention_speed.FP8_CASES:
        inputs = jax.eval_shape(lambda case=case: attention_speed.make_inputs(case, "bfloat16"))
        yield f"xla: {case.name}", *attention_speed.paged_program(backends.load("xla", TARGET), inputs)
        for change in [{}] if case.fp8 else [{}, *attention_speed.TILE_CHANGES[case.phase]]:
            loaded = backends.load("pallas", TARGET._replace(tuning=H100.tuning._replace(**change)))
            yield f"pallas {change}: {case.name}", *attention_speed.paged_program(loaded, inputs)
    for shape, dtype in quantised.SHAPES:
        kernel, (weight, _) = matmuls.load("pallas", TARGET, dtype).kernel, random_matrix(shape, dtype)
        for rows in quantised.ROW_COUNTS:
            x = jax.ShapeDtypeStruct((rows, shape.columns), dtype)
            yield f"{rows} rows by {shape}", lambda given, k=kernel, s=shape: k(*given, "float32", s), (x, weight)
    versions = quantised.make_versions(Device(TARGET, "bfloat16", "pallas", H100), quantised.GATE_AND_UP, tuned=True)
    for rows in (8, 256):
        x = jax.ShapeDtypeStruct((rows, quantised.GATE_AND_UP.columns), "bfloat16")
        for name, version in versions.items():
            yield f"{rows} rows: {name}", *quantised.make_program(version, x, 1)
    kernel = grouped.load("pallas", TARGET).kernel
    for case, tokens in itertools.product(experts.CASES, experts.TOKEN_COUNTS):
        inputs = jax.eval_shape(partial(experts.make_inputs, kernel, case, tokens, "bfloat16"))
        yield f"{case.name}, {tokens} tokens", partial(experts.multiply, kernel, case.shape), inputs
    for shape, batch, name in itertools.product(delta_net.SHAPES.values(), delta_net.BATCHES, ("pallas", "xla")):
        inputs = jax.eval_shape(partial(delta_net.make_inputs, shape, batch, "bfloat16"))
        yield (
            f"{name}: {shape}, {batch}",
            partial(delta_net.run_layers, delta_net_backends.load(name, TARGET), shape),
            inputs,
        )


def main():
    with absent_gpus(H100, 1, 1) as mesh:
        whole = NamedSharding(mesh, PartitionSpec())
        for name, function, inputs in programs():
            print(name, flush=True)
            shapes = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=whole), inputs)
            jax.jit(function).lower(shapes).compile()


if __name__ == "__main__":
    main()
