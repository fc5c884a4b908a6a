"""Runs `jaxserve plan --compile`, and reads the dumps of XLA, Mosaic and ptxas."""

import importlib.util
import json
import math
import re
from types import SimpleNamespace

import jax
import pytest

from tests.support.servers import jaxserve

MARKS = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("jax_cuda12_plugin"), reason="needs the compile extra"),
    pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="these are the figures of jax 0.12"),
]
SHARED_MEMORY = {"h100": 232_448, "h200": 232_448, "h20": 232_448, "a100-80gb": 166_912, "h100-pcie": 232_448}
SHARED_MEMORY |= dict.fromkeys(("a10g", "l4", "l40s", "rtx4090"), 99 * 1024)


def compile_plan(model, flags, env=None):
    xla, mosaic = model.with_name("xla"), model.with_name("mosaic")
    xla.mkdir(), mosaic.mkdir()
    line = ["plan", model, *flags.split(), "--json"]
    dumps = {"XLA_FLAGS": f"--xla_dump_to={xla} --xla_dump_emitter_re=ptx"}
    dumps |= {"MOSAIC_GPU_DUMP_TO": str(mosaic), "MOSAIC_GPU_DUMP_PTXAS": "1"}
    done = jaxserve(*line, "--compile", env=dumps | (env or {}))
    assert done.returncode == 0, done.stderr[-3000:]
    plan = json.loads(done.stdout)

    def texts(where, pattern):
        return [path.read_text() for path in where.glob(pattern)]

    return SimpleNamespace(
        plan=plan,
        compiled=plan["compiled"],
        log=done.stderr,
        estimate=json.loads(jaxserve(*[word for word in line if not str(word).startswith("--driver")], env=env).stdout),
        forwards=texts(xla, "**/*forward*after_optimizations.txt"),
        samplers=[
            *texts(xla, "**/*_sample*after_optimizations.txt"),
            *texts(xla, "**/*_prompt_logprobs*after_optimizations.txt"),
        ],
        copies=[
            *texts(xla, "**/*jit__gather*after_optimizations.txt"),
            *texts(xla, "**/*jit__scatter*after_optimizations.txt"),
        ],
        decode_launches=texts(xla, "decode-*/*thunk_sequence_after_thunk_passes.txt"),
        xla_ptx=texts(xla, "**/*.ptx"),
        ptxas=texts(mosaic, "*.ptxas"),
        ptx=texts(mosaic, "*.ptx"),
        resources=texts(mosaic, "*.resources.txt"),
    )


def fate_of_large_arguments(text, min_size=0):
    """The operations of the entry that take a matrix of weights or a pool, or a view of one, and how large a result
    each makes beside that argument."""
    held, fates = {}, []
    for name, shape, operation, rest in re.findall(r"%(\S+) = (.*?) ([\w-]+)\((.*)", text[text.index("\nENTRY ") :]):
        sizes = [math.prod(map(int, dims.split(","))) for dims in re.findall(r"\[([\d,]+)\]", shape)]
        taken = [held[each] for each in re.findall(r"%([\w.-]+)", rest.partition(")")[0]) if each in held]
        if (
            operation == "parameter"
            and re.search(r'op_name="(weights|buffers.kv_cache)', rest)
            and "," in shape.split("]")[0]
            and sizes[0] >= min_size
        ):
            held[name] = sizes[0]
        elif taken and (operation == "bitcast" or "scatter" in name) and sizes[0] in taken:
            held[name] = sizes[0]  # A view, or a write in place.
        elif taken and operation not in ("tuple", "while"):
            matmul = "gemm" in name or "cublas" in rest or "dot" in name
            fates.append("matmul" if matmul else "copy" if set(sizes) & set(taken) else "read")
    return fates
