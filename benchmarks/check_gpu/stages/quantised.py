"""Compares the Pallas matmul for packed weights with NumPy, and times quantised matmuls beside the 16-bit one."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from check_gpu.check import Check
from check_gpu.device import Device, open_device
from check_gpu.report import Figure
from check_gpu.timing import Program, time_programs
from jaxserve_kernels import matmul
from jaxserve_kernels.quantised import backends, xla
from jaxserve_kernels.quantised.check import TOLERANCE, disagreement, random_matrix
from jaxserve_kernels.quantised.weight_layout import PackedShape, QuantisedWeight
from jaxserve_kernels.target import pallas_unsupported_reason

SHAPES = [
    (PackedShape(6144, 4096, bits=4, group=128, zeros=False), "bfloat16"),
    (PackedShape(4096, 11008, bits=4, group=32, zeros=True), "float16"),
    (PackedShape(4160, 1536, bits=4, group=16, zeros=False), "bfloat16"),
    (PackedShape(4096, 4096, bits=8, group=128, zeros=True), "float16"),
    (PackedShape(4096, 4096, bits=8, group=128, zeros=True), "bfloat16"),
    (PackedShape(5120, 2048, bits=8, group=128, zeros=False, floating=True), "bfloat16"),
    (PackedShape(2048, 4096, bits=8, group=256, zeros=False, floating=True), "float16"),
]
ROW_COUNTS = (1, 16, 24, 200)
GATE_AND_UP = PackedShape(28672, 4096, bits=4, group=128, zeros=False)  # Of Llama-3.1-8B.
_KERNEL_CHANGES = [{"stages": 2}, {"stages": 4}, {"tiles_per_core": 1}, {"tiles_per_core": 4}]
_TOY_SHAPE = PackedShape(64, 256, bits=4, group=128, zeros=False)
_COPIES = 8  # Of the matrix, so that no matmul finds the last one's in L2.

Version = tuple[Callable[[jax.Array, Any], jax.Array], Any]  # A matmul, and its weights.


def check_and_measure(check: Check) -> None:
    device = open_device(check)
    for shape, dtype in [(_TOY_SHAPE, device.dtype)] if check.toy else SHAPES:
        _compare_with_numpy(check, device, shape, dtype)

    shape = _TOY_SHAPE if check.toy else GATE_AND_UP
    versions = make_versions(device, shape, tuned=not check.toy)
    for num_rows in (8,) if check.toy else (8, 32, 256):
        # Other settings of the kernel are tried only for the fewest rows, where it matters most.
        timed = {name: version for name, version in versions.items() if num_rows == 8 or "=" not in name}
        _measure(check, device, shape, timed, num_rows)


def _compare_with_numpy(check: Check, device: Device, shape: PackedShape, dtype: str) -> None:
    name = f"{device.pallas}, {shape.bits}-bit {shape.out} x {shape.columns} in groups of {shape.group}, {dtype}"
    if unsupported_reason := pallas_unsupported_reason(device.pallas, dtype, device.target):
        check.record(name, Figure(f"not run: {unsupported_reason}"))
        return
    with check.attempt(name):
        kernel = backends.load(device.pallas, device.target, dtype).kernel
        assert kernel
        fault = disagreement(kernel, shape, dtype, (8,) if check.toy else ROW_COUNTS * 3)
        check.record(name, Figure(fault or f"within {TOLERANCE} of NumPy", ok=not fault))


def make_versions(device: Device, shape: PackedShape, *, tuned: bool) -> dict[str, Version]:
    dtype = device.dtype
    has_pallas = not pallas_unsupported_reason(device.pallas, dtype, device.target)
    loaded = backends.load(device.pallas if has_pallas else "xla", device.target, dtype)
    versions: dict[str, Version] = {}
    for bits in (4, 8):
        shape = shape._replace(bits=bits)
        weight, unpacked = random_matrix(shape, dtype)
        versions[f"{bits}-bit, XLA"] = partial(xla.weight_only_matmul, matmul=matmul.on_gpu, out_dtype=dtype), weight
        if loaded.kernel:
            versions[f"{bits}-bit, Pallas"] = partial(loaded.kernel, out_dtype=dtype, shape=shape), weight  # type: ignore[call-arg]
        for change in _KERNEL_CHANGES if loaded.kernel and tuned and bits == 4 else ():
            kernel: Any = dataclasses.replace(loaded.kernel, **change)  # type: ignore[type-var]
            [(setting, value)] = change.items()
            versions[f"4-bit, Pallas with {setting}={value}"] = partial(kernel, out_dtype=dtype, shape=shape), weight
    dense = jnp.asarray(unpacked, dtype)
    for kind in sorted(loaded.eight_bit):
        weight = QuantisedWeight((dense * 1000).astype(kind), jnp.ones((1, shape.out)))
        versions[f"{kind} weights and activations"] = partial(xla.eight_bit_matmul, out_dtype=dtype), weight
    return {"16-bit": (partial(matmul.on_gpu, out_dtype=dtype), dense)} | versions


def make_program(version: Version, x: jax.Array, copies: int) -> Program:
    function, weight = version
    one = jax.jit(function)  # Or Mosaic would lay out the kernel anew for each copy.
    weights = [jax.tree.map(jnp.copy, weight) for _ in range(copies)]
    return Program(lambda given: [one(given[0], each) for each in given[1]], (x, weights))


def _measure(check: Check, device: Device, shape: PackedShape, versions: dict[str, Version], num_rows: int) -> None:
    copies = 1 if check.toy else _COPIES
    x = jax.random.normal(jax.random.key(0), (num_rows, shape.columns), device.dtype)
    programs = {name: make_program(version, x, copies) for name, version in versions.items()}
    times = time_programs(programs, 1 if check.toy else 10)
    micros = {name: each if isinstance(each, str) else each / copies * 1e6 for name, each in times.items()}

    for name, value in micros.items():
        figure = Figure(value, "us", ok="=" in name or not isinstance(value, str))
        if name != "16-bit":
            figure.beside = {"XLA's 16-bit matmul": micros["16-bit"]}
        if device.limits:
            weight_bytes = sum(array.nbytes for array in jax.tree.leaves(versions[name][1]))
            peak = device.limits.teraflops * 1e12 * (2 if "activations" in name else 1)
            least = max(weight_bytes / (device.limits.bandwidth * 1e9), 2 * num_rows * shape.out * shape.columns / peak)
            figure.limit = least * 1e6
        check.record(f"{num_rows} rows by {shape.out} x {shape.columns}: {name}", figure)
