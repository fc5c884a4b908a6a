"""Compiles the engine's programs for GPUs that are not there, and says what the compiler made of them."""

import os
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxserve.engine import sizing
from jaxserve.engine.absent import absent_gpus
from jaxserve.engine.batch import bucket
from jaxserve.engine.kernel_choice import choose_attention
from jaxserve.engine.programs import Programs, compiler_options, temp_bytes
from jaxserve.messages import FromEngine, Progress, Rehearse, Rehearsed
from jaxserve.models.llama import Runtime, attention_shapes
from jaxserve_kernels import matmul
from jaxserve_kernels.attention import backends
from jaxserve_sharding.gpus import GPUS

DECODE_STREAMS = 32


def rehearse(order: Rehearse, tell: Callable[[FromEngine], None]) -> Rehearsed:
    """Buckets differ only in size, so a decode step and the largest step stand for them all."""
    config, model, gpu = order.config, order.architecture, GPUS[order.gpu]
    dtype = sizing.gpu_dtype(config.dtype, model.dtype, gpu.capability[0])
    target = backends.Target(gpu.capability[0], gpu.cores, gpu.tiles)
    shapes = attention_shapes(model, config.tensor_parallel_size, config.block_size, dtype)
    backend, _ = choose_attention(config.attention_backend, shapes, set(model.windows), target, {}, tell, present=False)
    try:
        limits, _ = sizing.plan_limits(config, model, dtype, gpu=True, usable=gpu.share(config.gpu_memory_utilization))
    except sizing.NoRoom:  # By the estimate. The compiler may know better.
        limits = sizing.limits_for(config, model, 1, config.max_model_len or model.max_length, gpu=True)
    streams = min(DECODE_STREAMS, limits.rows(limits.tokens))
    tokens, draws = bucket(limits.token_buckets, streams), bucket(limits.draw_buckets, streams)

    tell(Progress("compiling"))
    with (
        absent_gpus(gpu, config.tensor_parallel_size, order.cuda) as mesh,
        tempfile.TemporaryDirectory() as scratch,
        ThreadPoolExecutor(min(os.cpu_count() or 1, 5)) as threads,
    ):
        runtime = Runtime(mesh, matmul.on_gpu, backends.load(backend, target))
        programs = Programs(model, runtime, limits, dtype, compiler_options(config))
        # Only a dump shows what the device is told to launch. It joins the user's own, if there is one.
        asked = re.search(r"--xla_dump_to=(\S+)", os.environ.get("XLA_FLAGS", ""))
        folder = Path(
            tempfile.mkdtemp(prefix="decode-", dir=asked[1] if asked and Path(asked[1]).is_dir() else scratch)
        )
        decode = programs.lower_forward(tokens), programs.lower_sample(draws)
        jobs = [threads.submit(lowered.compile, {"xla_dump_to": str(folder)}) for lowered in decode]
        jobs += [threads.submit(lowered.compile) for lowered in programs.lower_largest()]
        for done, job in enumerate(jobs, 1):
            job.result()
            tell(Progress("compiling", done, len(jobs)))
        launches = "\n".join(map(_launches, folder.glob("*.thunk_sequence.txt")))
    forward, _, *largest = (job.result() for job in jobs)
    outermost, temporaries = re.findall(r"^\d+: k(\w+)", launches, re.M), temp_bytes(largest)
    return Rehearsed(
        attention_backend=backend,
        temp_bytes=temporaries,
        working_bytes=temporaries + programs.state_bytes + sizing.GPU_HEADROOM,
        # By channel, since the text shows an asynchronous one twice.
        all_reduces=len(set(re.findall(r" all-reduce(?:-start)?\(.*channel_id=(\d+)", forward.as_text() or ""))),
        decode_tokens=tokens,
        decode_cuda_graphs=outermost.count("CommandBuffer"),
        decode_launches_outside_graphs=sum(kind not in ("CommandBuffer", "AsyncDone") for kind in outermost),
        decode_nccl_calls=len(re.findall(r"\d: k(?:AllReduce|AllGather|AllToAll|ReduceScatter)(?!Done)", launches)),
    )


def _launches(before: Path) -> str:
    """XLA writes the list a second time if it has gathered any of it into graphs."""
    after = before.with_name(before.name.replace(".txt", "_after_thunk_passes.txt"))
    return (after if after.exists() else before).read_text()
