"""The part of `jaxserve plan --compile` that compiles the engine's programs ahead of time, for absent GPUs."""

import dataclasses
import itertools
import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jax.stages import Compiled

from jaxserve.config.settings import Config
from jaxserve.engine.devices.aot_topology import absent_gpus
from jaxserve.engine.devices.backends import choose_backends, choose_draft_backends
from jaxserve.engine.devices.launches import launches_per_layer
from jaxserve.engine.devices.open import Notify
from jaxserve.engine.runner.programs.lowering import ProgramName
from jaxserve.engine.runner.programs.stage import Programs, temp_bytes
from jaxserve.engine.runner.programs.xla_options import compiler_options, matmul_options
from jaxserve.engine.runner.stage_transfer import lower_stage_transfer
from jaxserve.ipc.messages import AotCompile, AotCompileResult, Progress
from jaxserve.layers.runtime import Runtime
from jaxserve.models.model_config import ModelConfig
from jaxserve.planning.cache_layout import candidate_layouts
from jaxserve.planning.limits import Limits, bucket
from jaxserve.planning.memory import DoesNotFit, plan_memory, smallest_limits
from jaxserve.planning.placement import gpu_dtype, hosts_of, stages_of
from jaxserve.planning.working_memory import uncounted_bytes
from jaxserve_kernels.target import KernelTarget
from jaxserve_sharding.gpus import GPUS, Gpu
from jaxserve_sharding.mesh import stage_mesh

DECODE_STREAMS = 32
_NCCL_CALL = r"\d: k(?:AllReduce|AllGather|AllToAll|ReduceScatter|CollectivePermute)(?!Done)"


def aot_compile(request: AotCompile, notify: Notify) -> AotCompileResult:
    """Buckets differ only in size, so a decode step and the largest step stand for them all."""
    model = request.model_config
    gpu = GPUS[request.gpu]
    config = dataclasses.replace(request.config, nnodes=hosts_of(request.config))
    major, minor = gpu.capability
    dtype = gpu_dtype(config.dtype, model.spec, major)
    target = KernelTarget(major, gpu.cores, gpu.tuning, max_drafts=config.max_drafts, minor_capability=minor)
    chosen = choose_backends(config, model, dtype, target, {}, notify, self_test=False)
    draft_chosen = choose_draft_backends(config, model, dtype, target, {}, notify, self_test=False)
    limits = _estimate_limits(config, model, dtype, gpu)
    options = compiler_options(config) | matmul_options(gpu.tuning, model)
    num_streams = min(DECODE_STREAMS, limits.max_rows(limits.max_num_batched_tokens))
    num_sampled = min(num_streams * (1 + limits.max_drafts), limits.max_sample_rows)
    num_tokens = bucket(limits.token_buckets, num_sampled)

    notify(Progress("compiling"))
    with (
        absent_gpus(gpu, config.devices, config.nnodes, request.cuda) as mesh,
        tempfile.TemporaryDirectory() as scratch,
        ThreadPoolExecutor(min(os.cpu_count() or 1, 5)) as threads,
    ):
        kernels = chosen.load(target, dtype)
        stages = []
        for stage in stages_of(config, model):
            runtime = Runtime(stage_mesh(mesh, stage), kernels)
            draft_runtime = Runtime(runtime.mesh, draft_chosen.load(target, dtype)) if draft_chosen else None
            stages.append(Programs(model, stage, runtime, limits, dtype, options, draft_runtime))

        decode_programs = [programs.lower_forward(num_tokens) for programs in stages]
        output_program = ProgramName(stages[-1].output_kind, bucket(limits.sample_buckets, num_sampled))
        decode_programs.append(stages[-1].lower(output_program))
        if model.draft:
            num_draft_rows = bucket(limits.draft_buckets, min(num_streams, limits.max_draft_rows))
            decode_programs.append(stages[-1].lower(ProgramName("draft", num_draft_rows)))
        for source, destination in itertools.pairwise(stages):
            if source.stage.sends_across:
                decode_programs.append(lower_stage_transfer(source, destination, num_tokens))
        dump_folder = _make_dump_folder(scratch)  # Only a dump shows what the device is told to launch.
        decode_jobs = [threads.submit(each.compile, {"xla_dump_to": str(dump_folder)}) for each in decode_programs]
        largest_jobs = []  # For each stage.
        for programs in stages:
            largest_jobs.append([threads.submit(programs.lower(name).compile) for name in programs.largest_names()])

        jobs = [*decode_jobs, *itertools.chain(*largest_jobs)]
        for num_done, job in enumerate(jobs, 1):
            job.result()
            notify(Progress("compiling", num_done, len(jobs)))
        launches = "\n".join(map(_read_launches, dump_folder.glob("*.thunk_sequence.txt")))

    top_level_launches = re.findall(r"^\d+: k(\w+)", launches, re.MULTILINE)
    temporaries = [temp_bytes(job.result() for job in stage_jobs) for stage_jobs in largest_jobs]
    counted = max(temporary + programs.state_bytes for temporary, programs in zip(temporaries, stages, strict=True))
    weight_names = list(stages[0].weights)
    return AotCompileResult(
        attention_backend=chosen.attention_names,
        linear_backend=chosen.linear,
        temp_bytes=max(temporaries),
        working_bytes=counted + uncounted_bytes(config, model, dtype, limits),
        all_reduces=sum(_count_all_reduces(job.result()) for job in decode_jobs[: len(stages)]),
        largest_launches_per_layer=launches_per_layer(largest_jobs[0][0].result().as_text() or "", weight_names),
        decode_tokens=num_tokens,
        decode_launches_per_layer=launches_per_layer(decode_jobs[0].result().as_text() or "", weight_names),
        decode_cuda_graphs=top_level_launches.count("CommandBuffer"),
        decode_launches_outside_graphs=sum(kind not in ("CommandBuffer", "AsyncDone") for kind in top_level_launches),
        decode_nccl_calls=len(re.findall(_NCCL_CALL, launches)),
    )


def _estimate_limits(config: Config, model: ModelConfig, dtype: str, gpu: Gpu) -> Limits:
    try:
        return plan_memory(config, model, dtype, gpu=True, usable=gpu.share(config.gpu_memory_utilization)).limits
    except DoesNotFit:  # That is by the estimate. The compiler may know better.
        layout = candidate_layouts(model.spec, stages_of(config, model), config.block_size, model.draft)[-1]
        return smallest_limits(config, model, layout)


def _make_dump_folder(scratch: str) -> Path:
    """The folder is within the user's own dump, if XLA_FLAGS asks for one."""
    users_dump = re.search(r"--xla_dump_to=(\S+)", os.environ.get("XLA_FLAGS", ""))
    parent = users_dump[1] if users_dump and Path(users_dump[1]).is_dir() else scratch
    return Path(tempfile.mkdtemp(prefix="decode-", dir=parent))


def _count_all_reduces(program: Compiled) -> int:
    """The text shows an asynchronous one twice. XLA's own have a channel each, and ours share one but have names."""
    names_and_channels = re.findall(
        r"%(psum\.\d+)?\S* = .* all-reduce(?:-start)?\(.*channel_id=(\d+)", program.as_text() or ""
    )
    return len(set(names_and_channels))


def _read_launches(path: Path) -> str:
    """XLA writes the list of launches a second time if it has gathered any of them into CUDA graphs."""
    with_graphs = path.with_name(path.name.replace(".txt", "_after_thunk_passes.txt"))
    return (with_graphs if with_graphs.exists() else path).read_text()
