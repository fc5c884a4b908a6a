"""The part of `gpu.py` that times quantised products beside the 16-bit one."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxserve_kernels import matmul
from jaxserve_kernels.attention.backends import Target
from jaxserve_kernels.quantised import backends, xla
from jaxserve_kernels.quantised.check import random_matrix
from jaxserve_kernels.quantised.form import Quantised, Shape

SWEEP = [{"stages": 2}, {"stages": 4}, {"tiles_per_core": 1}, {"tiles_per_core": 4}]


def seconds(product: Callable[[jax.Array, Any], jax.Array], x: jax.Array, weight: Any, copies: int) -> float:
    """For one product. Each has its own copy of the matrix, so that none finds the last one's in L2."""
    weights, one = [jax.tree.map(jnp.copy, weight) for _ in range(copies)], jax.jit(product)
    run, times = jax.jit(lambda x, weights: [one(x, each) for each in weights]), []
    for _ in range(1 + copies):
        began = time.perf_counter()
        jax.block_until_ready(run(x, weights))
        times.append((time.perf_counter() - began) / copies)
    return statistics.median(times[1:])


def products(target: Target, dtype: str, *, toy: bool) -> Iterator[str]:
    """At the size of Llama-3.1-8B's gate and up."""
    (out, columns), counts, copies = ((64, 256), (8,), 1) if toy else ((28672, 4096), (8, 32, 256), 16)
    name, shapes = "pallas-interpret" if toy else "pallas", [Shape(out, columns, bits, 128, False) for bits in (4, 8)]
    loaded = backends.load(
        "xla" if backends.obstacle(name, set(shapes), dtype, target.capability) else name, target, dtype
    )
    matrices = {shape.bits: random_matrix(shape, dtype) for shape in shapes}
    wide = jnp.asarray(matrices[8][1], dtype)
    versions: dict[str, tuple[Any, Any]] = {}
    for bits, (weight, _) in matrices.items():
        versions[f"{bits}-bit, XLA"] = partial(xla.product, matmul=matmul.on_gpu, result=dtype), weight
        for changes in itertools.chain([{}], SWEEP if bits == 4 and not toy else ()) if loaded.kernel else ():
            kernel = dataclasses.replace(loaded.kernel, **changes)  # type: ignore[type-var]
            versions[f"{bits}-bit, Pallas {changes or ''}"] = partial(kernel, result=dtype), weight
    for kind in sorted(loaded.eight_bit):
        weight = Quantised((wide * 1000).astype(kind), jnp.ones((1, out)))
        versions[f"{kind} weights and activations"] = partial(xla.eight_bit_product, result=dtype), weight

    xs = [jax.random.normal(jax.random.key(0), (count, columns), dtype) for count in counts]
    plain = [seconds(partial(matmul.on_gpu, result=dtype), x, wide, copies) for x in xs]
    yield f"| product with {out} x {columns} | " + " | ".join(f"{count} rows" for count in counts) + " |"
    yield "| --- " * (1 + len(counts)) + "|"
    yield "| 16-bit | " + " | ".join(f"{each * 1e6:.0f} us" for each in plain) + " |"
    for label, (product, weight) in versions.items():
        gains = (base / seconds(product, x, weight, copies) for x, base in zip(xs, plain, strict=True))
        yield f"| {label} | " + " | ".join(f"{gain:.2f} times as fast" for gain in gains) + " |"
    yield ""
