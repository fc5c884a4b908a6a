"""Compiles the kernels' largest tiles for an absent GPU. Mosaic keeps its first target, so each GPU needs a process."""

import sys

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxserve.engine.devices.aot_topology import absent_gpus
from jaxserve_kernels.attention import backends, check
from jaxserve_kernels.attention.paged import AttentionShape
from jaxserve_kernels.grouped import backends as grouped
from jaxserve_kernels.grouped.check import random_case
from jaxserve_kernels.grouped.shapes import StackShape
from jaxserve_kernels.quantised import backends as matmuls
from jaxserve_kernels.quantised.check import random_matrix
from jaxserve_kernels.quantised.weight_layout import PackedShape
from jaxserve_kernels.target import KernelTarget
from jaxserve_sharding.gpus import GPUS


def attention(target, dim, fp8):
    shapes = AttentionShape(2, 4, dim, 16, "bfloat16", fp8=fp8)
    batch = check.random_batch(shapes, [(1, 70), (20, 400)], tokens=64, rows=8)
    backend = backends.load("pallas", target)
    return lambda given: check.run_layer(backend, given, None), check.layer_arrays(*batch, shapes)


def packed_matmul(target, bits):
    shape = PackedShape(out=128, columns=1024, bits=bits, group=128, zeros=False)
    kernel = matmuls.load("pallas", target, "bfloat16").kernel
    weight, _ = random_matrix(shape, "bfloat16")
    x = jax.ShapeDtypeStruct((64, shape.columns), "bfloat16")
    return lambda given: kernel(*given, "float32", shape), (x, weight)


def grouped_matmul(target):
    shape = StackShape(256, 1024)
    kernel = grouped.load("pallas", target).kernel
    return lambda given: kernel(*given, shape), random_case(shape, "bfloat16", 64)[:3]


def make_program(name, target):
    """`name` is like attention-256, attention-256-fp8, packed-4 or grouped."""
    kind, *options = name.split("-")
    if kind == "attention":
        return attention(target, int(options[0]), "fp8" in options)
    if kind == "packed":
        return packed_matmul(target, int(options[0]))
    return grouped_matmul(target)


def main(gpu_name, *names):
    gpu = GPUS[gpu_name]
    target = KernelTarget(gpu.capability[0], gpu.cores, gpu.tuning, minor_capability=gpu.capability[1])
    with absent_gpus(gpu, 1, 1) as mesh:
        whole = NamedSharding(mesh, PartitionSpec())
        for name in names:
            function, inputs = make_program(name, target)
            shapes = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=whole), inputs)
            jax.jit(function).lower(shapes).compile()


if __name__ == "__main__":
    main(*sys.argv[1:])
