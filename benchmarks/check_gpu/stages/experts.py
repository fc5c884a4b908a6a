"""Compares the Pallas grouped matmul with NumPy, and times it beside XLA's loop and the hardware's limit."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from check_gpu.check import Check
from check_gpu.device import Device, open_device
from check_gpu.report import Figure
from check_gpu.timing import Program, time_programs
from jaxserve_kernels import matmul
from jaxserve_kernels.grouped import backends
from jaxserve_kernels.grouped.check import TOLERANCE, disagreement, random_case, tile_heights
from jaxserve_kernels.grouped.shapes import StackShape
from jaxserve_kernels.grouped.tiles import GroupedMatmul, sort_pairs
from jaxserve_kernels.grouped.xla import XlaGroupedMatmul
from jaxserve_kernels.quantised.weight_layout import PackedShape
from jaxserve_kernels.target import pallas_unsupported_reason


class ExpertsCase(NamedTuple):
    """The gate and the up projection of a published model."""

    name: str
    shape: StackShape
    num_experts: int
    top_k: int


def _packed(*sizes: Any, **options: Any) -> StackShape:
    packed = PackedShape(*sizes, **options)
    return StackShape(packed.out, packed.columns, packed)


CASES = [
    ExpertsCase("Qwen3-30B-A3B in 16 bits", StackShape(1536, 2048), 128, 8),
    ExpertsCase("Qwen3-30B-A3B in fp8", _packed(1536, 2048, 8, 128, zeros=False, floating=True), 128, 8),
    ExpertsCase("gpt-oss-20b in MXFP4", _packed(5760, 2944, 4, 32, zeros=False, floating=True), 32, 4),
    ExpertsCase("Qwen3-30B-A3B in AWQ", _packed(1536, 2048, 4, 128, zeros=True), 128, 8),
]
TOKEN_COUNTS = (1, 32, 4096)
_TOY_CASE = ExpertsCase("toy", StackShape(64, 64), 4, 2)


def check_and_measure(check: Check) -> None:
    device = open_device(check)
    if reason := pallas_unsupported_reason(device.pallas, device.dtype, device.target):
        check.record("the grouped matmul", Figure(f"not run: {reason}"))
        return
    kernel = backends.load(device.pallas, device.target).kernel
    assert kernel
    for case in [_TOY_CASE] if check.toy else CASES:
        with check.attempt(case.name):
            fault = disagreement(kernel, case.shape, device.dtype, (8,) if check.toy else tile_heights(kernel))
            check.record(case.name, Figure(fault or f"within {TOLERANCE} of NumPy", ok=not fault))
            for num_tokens in (1,) if check.toy else TOKEN_COUNTS:
                _measure(check, device, kernel, case, num_tokens)


def random_choices(case: ExpertsCase, num_tokens: int) -> np.ndarray:
    scores = np.random.default_rng(0).random((num_tokens, case.num_experts))
    return scores.argsort(1)[:, : case.top_k].astype(np.int32)


def make_inputs(kernel: GroupedMatmul, case: ExpertsCase, num_tokens: int, dtype: str) -> tuple[Any, ...]:
    """Returns the kernel's arguments, for tokens that choose their experts at random."""
    choices = random_choices(case, num_tokens)
    pairs = sort_pairs(jnp.asarray(choices), case.num_experts, kernel.tile_rows(choices.size, case.num_experts))
    x = jax.random.normal(jax.random.key(0), (len(pairs.tokens), case.shape.columns), dtype)
    few_experts = random_case(case.shape, dtype, 1).stack
    stack = jax.tree.map(lambda array: jnp.repeat(array[:1], case.num_experts, axis=0), few_experts)
    return x, stack, pairs.tiles


def multiply(kernel: GroupedMatmul, shape: StackShape, inputs: tuple[Any, ...]) -> jax.Array:
    x, stack, tiles = inputs
    return kernel(x, stack, tiles, shape)


def _measure(check: Check, device: Device, kernel: GroupedMatmul, case: ExpertsCase, num_tokens: int) -> None:
    """One token's experts fit in L2, so that figure can pass the limit of the memory."""
    programs = {}
    for name, version in {"Pallas": kernel, "XLA": XlaGroupedMatmul(matmul.on_gpu)}.items():
        inputs = make_inputs(version, case, num_tokens, device.dtype)
        programs[name] = Program(partial(multiply, version, case.shape), inputs)
    times = time_programs(programs, 1 if check.toy else 10)
    micros = {name: each if isinstance(each, str) else each * 1e6 for name, each in times.items()}

    figure = Figure(micros["Pallas"], "us", ok=not isinstance(micros["Pallas"], str), beside={"XLA": micros["XLA"]})
    if device.limits:
        num_weights = case.shape.out * case.shape.columns
        num_bytes = len(np.unique(random_choices(case, num_tokens))) * num_weights * case.shape.bits / 8
        operations = 2 * num_tokens * case.top_k * num_weights
        figure.limit = max(num_bytes / device.limits.bandwidth / 1e3, operations / device.limits.teraflops / 1e6)
    check.record(f"{case.name}, {num_tokens} tokens", figure)
