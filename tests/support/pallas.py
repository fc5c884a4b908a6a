"""Runs the Pallas kernels in Mosaic's interpreter, or lowers them. A failure can wedge the process."""

import contextlib
import dataclasses
import os
import re
from unittest import mock

import jax

from jaxserve.supervisor.environment import INTERPRETER_ENVIRONMENT
from jaxserve_kernels.attention import backends, check
from jaxserve_kernels.delta_net import backends as delta_net_backends
from jaxserve_kernels.delta_net import check as delta_net_check
from jaxserve_kernels.grouped import check as grouped_check
from jaxserve_kernels.grouped.shapes import StackShape
from jaxserve_kernels.quantised import check as packed_check
from jaxserve_kernels.target import KernelTarget
from jaxserve_sharding import gpus
from tests.support.attention import error


def _patches(version, fault):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jaxserve_kernels.attention.pallas import blocks, merge, mma

    kernel, mask, pages, wait = (
        mma.MmaKernel,
        blocks.ContextBlocks.mask,
        blocks.ContextBlocks.page_slices,
        plgpu.barrier_wait,
    )
    if version in ("ampere", "ada"):  # The interpreter has no cp.async, so this checks the arithmetic alone.
        yield plgpu, "copy_gmem_to_smem", lambda source, into, **_: into.__setitem__(..., source[...])
        yield plgpu, "wait_gmem_to_smem", lambda _: None
    if version.endswith("with-tma"):
        yield mma, "MmaKernel", lambda *args, **kwargs: dataclasses.replace(kernel(*args, **kwargs), use_tma=True)
    yield merge, "_SPLITS_AT_ONCE", 3  # So that a few splits take several steps.
    if fault == "store-wait":
        yield plgpu, "wait_smem_to_gmem", lambda *_, **__: None
    if fault == "mask":
        yield (
            blocks.ContextBlocks,
            "mask",
            lambda self, scores, index, *rest: mask(self, scores, index - self.shape.group, *rest),
        )
    if fault == "page":
        yield (
            blocks.ContextBlocks,
            "page_slices",
            lambda *arguments: [*pages(*arguments)[:1] * 2, *pages(*arguments)[2:]],
        )
    if fault == "tail":
        yield blocks.ContextBlocks, "zero_stray_values", lambda *_: None
    if fault == "before-window":  # Only the values past the context's end are zeroed.
        zero = blocks.ContextBlocks.zero_stray_values

        def zero_only_the_tail(self, values, item, step):
            zero(self, values, item._replace(first_key=0), step)

        yield blocks.ContextBlocks, "zero_stray_values", zero_only_the_tail
    if fault == "wait":  # The wait for a block comes after its use, where the fence is.
        late = []
        yield plgpu, "barrier_wait", late.append
        yield plgpu, "commit_smem", lambda: wait(late.pop())


def interpret(version, shapes, spans, window, tokens, rows=8, fault=None, max_drafts=0, **tiles):
    """The largest difference from dense attention, and whether a race or a copy left in flight was found."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    os.environ.update(INTERPRETER_ENVIRONMENT)
    jax.config.update("jax_platforms", "cpu")
    jax.clear_caches()
    hopper = version == "hopper"
    target = KernelTarget(9 if hopper else 8, 2, (gpus.HOPPER if hopper else gpus.AMPERE)._replace(**tiles))
    target = target._replace(max_drafts=max_drafts, minor_capability=9 if version.startswith("ada") else 0)
    with contextlib.ExitStack() as stack:
        for patch in _patches(version, fault):
            stack.enter_context(mock.patch.object(*patch))
        try:
            difference = error(backends.load("pallas-interpret", target), shapes, spans, window, tokens, rows)
        except jax.errors.JaxRuntimeError as failure:
            if not re.search("RACE DETECTED|Not all copy_smem_to_gmem", str(failure)):
                raise
            return float("nan"), True
    return difference, gpu_callbacks.get_races().races_found


def lower(gpu_name, shapes, window):
    """How many kernels a mixed batch has, once Mosaic has given every value a layout."""
    from jax.experimental.mosaic.gpu import utils

    os.environ.update(INTERPRETER_ENVIRONMENT)  # The process is shared with `interpret`.
    jax.config.update("jax_platforms", "cpu")
    gpu = gpus.GPUS[gpu_name]
    attention = backends.load("pallas", KernelTarget(gpu.capability[0], gpu.cores, gpu.tuning))
    batch = check.random_batch(shapes, [(1, 70), (20, 400)], tokens=64, rows=8)
    with mock.patch.object(utils, "_infer_arch", return_value=gpu.capability):
        traced = check.run_layer.trace(attention, check.layer_arrays(*batch, shapes), window)
        return traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu")


def multiply(version, shape, dtype, rows, fault=None):
    """How the linear kernel, or for a stack the grouped one, differs from NumPy, and whether a race was found."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    from jaxserve_kernels.grouped.pallas import PallasGroupedMatmul
    from jaxserve_kernels.quantised.pallas import PallasMatmul

    os.environ.update(INTERPRETER_ENVIRONMENT)
    jax.config.update("jax_platforms", "cpu")
    jax.clear_caches()
    kernel = PallasMatmul(version == "hopper", cores=2, interpret=True, has_small_shared_memory=version == "ada")
    checker = packed_check
    if isinstance(shape, StackShape):
        kernel, checker = PallasGroupedMatmul(version == "hopper", interpret=True), grouped_check
    with contextlib.ExitStack() as stack:
        for patch in _patches(version, fault):
            stack.enter_context(mock.patch.object(*patch))
        try:
            return checker.disagreement(kernel, shape, dtype, (rows,)), gpu_callbacks.get_races().races_found
        except jax.errors.JaxRuntimeError as failure:
            if "RACE DETECTED" not in str(failure):
                raise
            return None, True


def delta_net(version, shape, steps, tokens, fault=None):
    """The largest difference of the delta-net kernels from NumPy, and whether a race was found."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    from jaxserve_kernels.delta_net.pallas import chunks

    os.environ.update(INTERPRETER_ENVIRONMENT)
    jax.config.update("jax_platforms", "cpu")
    jax.clear_caches()
    backend = delta_net_backends.load("pallas-interpret", KernelTarget(9 if version == "hopper" else 8, 2, None))
    store_rows = chunks._store_rows
    with contextlib.ExitStack() as stack:
        if fault == "whole-tile":  # It stores the rows of other prompts' tokens too.
            spoilt = mock.Mock(
                side_effect=lambda to, tile, start, _, shared: store_rows(to, tile, start * 0, 64, shared)
            )
            stack.enter_context(mock.patch.object(chunks, "_store_rows", spoilt))
        try:
            difference = delta_net_check.largest_error(backend, shape, "float16", steps, tokens)
        except jax.errors.JaxRuntimeError as failure:
            if "RACE DETECTED" not in str(failure):
                raise
            return float("nan"), True
    return difference, gpu_callbacks.get_races().races_found
