"""Compiles the engine's programs for GPUs that are not there, and says what the compiler made of them."""

import dataclasses
import itertools
import os
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jax.stages import Compiled

from jaxserve.engine.devices.aot_topology import absent_gpus
from jaxserve.engine.devices.backends import choose_kernels
from jaxserve.engine.runner.programs import Programs, temp_bytes
from jaxserve.engine.runner.stage_transfer import lower_stage_transfer
from jaxserve.engine.runner.xla_options import compiler_options
from jaxserve.ipc.messages import AotCompile, AotCompileResult, FromEngine, Progress
from jaxserve.layers.linear import Runtime
from jaxserve.planning import advice, memory
from jaxserve.planning.limits import bucket
from jaxserve_kernels.attention import backends
from jaxserve_sharding.gpus import GPUS
from jaxserve_sharding.mesh import stage_mesh

DECODE_STREAMS = 32
_NCCL_CALL = r"\d: k(?:AllReduce|AllGather|AllToAll|ReduceScatter|CollectivePermute)(?!Done)"


def aot_compile(order: AotCompile, notify: Callable[[FromEngine], None]) -> AotCompileResult:
    """Buckets differ only in size, so a decode step and the largest step stand for them all."""
    model, gpu = order.model_config, GPUS[order.gpu]
    config = dataclasses.replace(order.config, nnodes=memory.hosts_of(order.config))
    dtype = memory.gpu_dtype(config.dtype, model.dtype, gpu.capability[0])
    target = backends.Target(gpu.capability[0], gpu.cores, gpu.tiles)
    chosen = choose_kernels(config, model, dtype, target, {}, notify, present=False)
    try:
        limits, _ = advice.plan_limits(config, model, dtype, gpu=True, usable=gpu.share(config.gpu_memory_utilization))
    except advice.NoRoom:  # By the estimate. The compiler may know better.
        limits = memory.limits_for(config, model, 1, config.max_model_len or model.max_length, gpu=True)
    streams = min(DECODE_STREAMS, limits.rows(limits.tokens))
    tokens, draws = bucket(limits.token_buckets, streams), bucket(limits.draw_buckets, streams)

    notify(Progress("compiling"))
    with (
        absent_gpus(gpu, config.devices, config.nnodes, order.cuda) as mesh,
        tempfile.TemporaryDirectory() as scratch,
        ThreadPoolExecutor(min(os.cpu_count() or 1, 5)) as threads,
    ):
        kernels, options = chosen.load(target, dtype), compiler_options(config)
        stages = [
            Programs(model, stage, Runtime(stage_mesh(mesh, stage), *kernels), limits, dtype, options)
            for stage in memory.stages_of(config, model)
        ]
        # Only a dump shows what the device is told to launch. It joins the user's own, if there is one.
        asked = re.search(r"--xla_dump_to=(\S+)", os.environ.get("XLA_FLAGS", ""))
        folder = Path(
            tempfile.mkdtemp(prefix="decode-", dir=asked[1] if asked and Path(asked[1]).is_dir() else scratch)
        )
        decode = [*(stage.lower_forward(tokens) for stage in stages), stages[-1].lower_sample(draws)]
        decode += [
            lower_stage_transfer(*pair, tokens) for pair in itertools.pairwise(stages) if pair[0].stage.sends_across
        ]
        decoding = [threads.submit(lowered.compile, {"xla_dump_to": str(folder)}) for lowered in decode]
        largest = [[threads.submit(lowered.compile) for lowered in stage.lower_largest()] for stage in stages]
        jobs = [*decoding, *itertools.chain(*largest)]
        for done, job in enumerate(jobs, 1):
            job.result()
            notify(Progress("compiling", done, len(jobs)))
        launches = "\n".join(map(_launches, folder.glob("*.thunk_sequence.txt")))
    outermost = re.findall(r"^\d+: k(\w+)", launches, re.M)
    temporaries = [temp_bytes(job.result() for job in own) for own in largest]
    working = max(temporary + stage.state_bytes for temporary, stage in zip(temporaries, stages, strict=True))
    return AotCompileResult(
        attention_backend=chosen.attention,
        linear_backend=chosen.linear,
        temp_bytes=max(temporaries),
        working_bytes=working + memory.spare_bytes(config, model, dtype, limits),
        all_reduces=sum(_all_reduces(job.result()) for job in decoding[: len(stages)]),
        decode_tokens=tokens,
        decode_cuda_graphs=outermost.count("CommandBuffer"),
        decode_launches_outside_graphs=sum(kind not in ("CommandBuffer", "AsyncDone") for kind in outermost),
        decode_nccl_calls=len(re.findall(_NCCL_CALL, launches)),
    )


def _all_reduces(program: Compiled) -> int:
    """The text shows an asynchronous one twice. XLA's own have a channel each, and ours share one but have names."""
    return len(
        set(re.findall(r"%(psum\.\d+)?\S* = .* all-reduce(?:-start)?\(.*channel_id=(\d+)", program.as_text() or ""))
    )


def _launches(before: Path) -> str:
    """XLA writes the list a second time if it has gathered any of it into graphs."""
    after = before.with_name(before.name.replace(".txt", "_after_thunk_passes.txt"))
    return (after if after.exists() else before).read_text()
