"""vLLM's flags that are not settings here: ignored if they would change nothing, and otherwise refused.

docs/from-vllm.md lists them all, and a test keeps its tables equal to these.
"""

import logging
from typing import NamedTuple

from jaxserve.config import speculative
from jaxserve.errors import StartupError

log = logging.getLogger("jaxserve")

_NO_SWAP = "a preempted request is recomputed, or copied back from the host cache of --kv-offloading-size"
_NO_WORKERS = "one engine process drives all of a host's devices"
_AUTOMATIC_GRAPHS = "XLA captures CUDA graphs for every bucket by itself"
_ALWAYS_CHUNKED = "chunked prefill is always on, and shares each step with the running requests"
_ALWAYS_ASYNC = "up to two steps, or one for each pipeline stage, are in flight"
_ONE_FRONT_END = "there is always one front end, in a separate process from the engine"
_LOCAL_REPLICAS = "all replicas are child processes of one front end, which reaches them without a port"
_TEXT_ONLY = "of a multimodal checkpoint, only the text model is ever loaded"
_SNAPSHOTS = "recurrent states are always cached, as snapshots at any page boundary"
_FLOAT32_STATES = "recurrent states are always float32"
_NO_ACCESS_LOG = "there is no access log, only a line for each request"

# These two give the reason for which each flag is ignored.
_IGNORED_SWITCHES = {
    "worker_use_ray": _NO_WORKERS,
    "engine_use_ray": _NO_WORKERS,
    "ray_workers_use_nsight": _NO_WORKERS,
    "headless": "rank 0 always serves, and the other ranks answer only the health probes",
    "enable_chunked_prefill": _ALWAYS_CHUNKED,
    "trust_remote_code": "a checkpoint's code is never run, and the supported models need none",
    "async_scheduling": _ALWAYS_ASYNC,
    "disable_async_output_proc": _ONE_FRONT_END,
    "disable_frontend_multiprocessing": _ONE_FRONT_END,
    "use_v2_block_manager": "there is only one block manager",
    "disable_cascade_attn": "there is no cascade attention",
    "disable_uvicorn_access_log": _NO_ACCESS_LOG,
    "disable_fastapi_docs": "there are no documentation routes",
    "enable_prompt_tokens_details": "usage always counts cached tokens",
    "enable_request_id_headers": "X-Request-Id is always sent",
    "fully_sharded_loras": "a LoRA adapter is sharded as its base weight is, and needs no collective of its own",
    "enable_auto_tool_choice": "tool_choice may always be auto",
    "language_model_only": _TEXT_ONLY,
    "skip_mm_profiling": _TEXT_ONLY,
    "enable_mamba_shared_prefix_checkpoint": _SNAPSHOTS,
    "use_tqdm_on_load": "a terminal always gets progress bars",
}
_IGNORED_OPTIONS = {
    "swap_space": _NO_SWAP,
    "preemption_mode": _NO_SWAP,
    "distributed_executor_backend": _NO_WORKERS,
    "max_parallel_loading_workers": _NO_WORKERS,
    "max_seq_len_to_capture": _AUTOMATIC_GRAPHS,
    "max_context_len_to_capture": _AUTOMATIC_GRAPHS,
    "cudagraph_capture_sizes": _AUTOMATIC_GRAPHS,
    "max_cudagraph_capture_size": _AUTOMATIC_GRAPHS,
    "model_impl": "there is one implementation of each model",
    "stream_interval": "tokens are sent at once, and merged only when the client or the front end falls behind",
    "disable_access_log_for_endpoints": _NO_ACCESS_LOG,
    "compilation_config": "XLA compiles every program, and has no use for torch.compile's options",
    "num_scheduler_steps": _ALWAYS_ASYNC,
    "scheduler_delay_factor": _ALWAYS_CHUNKED,
    "max_num_partial_prefills": _ALWAYS_CHUNKED,
    "long_prefill_token_threshold": _ALWAYS_CHUNKED,
    "tokenizer_pool_size": "long prompts are tokenized on threads",
    "api_server_count": _ONE_FRONT_END,
    "prefix_caching_hash_algo": "the prefix cache always uses SHA-256",
    "code_revision": "a checkpoint's code is never run",
    "uvicorn_log_level": _NO_ACCESS_LOG,
    "max_log_len": "prompts are never logged",
    "guided_decoding_backend": "structured output always goes through llguidance",
    "limit_mm_per_prompt": _TEXT_ONLY,
    "mm_encoder_tp_mode": _TEXT_ONLY,
    "mm_processor_cache_gb": _TEXT_ONLY,
    "mm_processor_cache_type": _TEXT_ONLY,
    "mamba_cache_mode": _SNAPSHOTS,
    "mamba_block_size": _SNAPSHOTS,
    "mamba_cache_dtype": _FLOAT32_STATES,
    "mamba_ssm_cache_dtype": _FLOAT32_STATES,
    "gdn_prefill_backend": "--attention-backend chooses the delta-net kernels too",
    "data_parallel_address": _LOCAL_REPLICAS,
    "data_parallel_rpc_port": _LOCAL_REPLICAS,
    "data_parallel_coordinator_startup_timeout_seconds": _LOCAL_REPLICAS,
    "max_cpu_loras": "every loaded LoRA adapter stays in the host's memory",
}


class RefusedFlag(NamedTuple):
    """A flag for something that jaxserve does not do."""

    fix: str = "leave it out"
    harmless_values: tuple[str, ...] = ()  # These ask for what jaxserve does anyway, and are ignored.


_USE_PROMPT_LOOKUP = f"--speculative-config {speculative.EXAMPLE}"
_USE_DRAFT = f"--speculative-config {speculative.DRAFT_EXAMPLE}"
_NO_CLIENT_CERTIFICATES = "--api-key, or check clients' certificates in a proxy"
_USE_PROXY = "do that in a reverse proxy"
_SERVER_A_HOST = "a server on each host, with that host's replicas as --data-parallel-size, behind a load balancer"
_EDIT_CONFIG = "make the change in a copy of config.json"

_REFUSED_SWITCHES = {
    "enable_ssl_refresh": RefusedFlag("restart the server to load a new certificate"),
    "exclude_tools_when_tool_choice_none": RefusedFlag("send no tools with such a request"),
    "disable_sliding_window": RefusedFlag(_EDIT_CONFIG),
    "skip_tokenizer_init": RefusedFlag("leave it out: a prompt may always be token ids"),
    "return_tokens_as_token_ids": RefusedFlag("set return_tokens_as_token_ids in each request"),
    "enable_force_include_usage": RefusedFlag("set stream_options.include_usage in each request"),
    "enable_sleep_mode": RefusedFlag(),
    "data_parallel_hybrid_lb": RefusedFlag(_SERVER_A_HOST),
    "data_parallel_external_lb": RefusedFlag(_SERVER_A_HOST),
    "data_parallel_multi_port_external_lb": RefusedFlag(_SERVER_A_HOST),
}
_REFUSED_OPTIONS = {
    "kv_offloading_backend": RefusedFlag("leave it out: --kv-offloading-size needs no other", ("native",)),
    "data_parallel_size_local": RefusedFlag(_SERVER_A_HOST),
    "data_parallel_rank": RefusedFlag(_SERVER_A_HOST),
    "data_parallel_start_rank": RefusedFlag(_SERVER_A_HOST),
    "data_parallel_backend": RefusedFlag(harmless_values=("mp",)),
    "lora_dtype": RefusedFlag(harmless_values=("auto",)),
    "cpu_offload_gb": RefusedFlag("more GPUs, or a quantised checkpoint", ("0", "0.0")),
    "response_role": RefusedFlag(harmless_values=("assistant",)),
    "task": RefusedFlag(harmless_values=("auto", "generate")),
    "config_format": RefusedFlag(harmless_values=("auto", "hf")),
    "chat_template_content_format": RefusedFlag(harmless_values=("auto", "string")),
    "ssl_cert_reqs": RefusedFlag(_NO_CLIENT_CERTIFICATES, ("0",)),
    "ssl_ca_certs": RefusedFlag(_NO_CLIENT_CERTIFICATES),
    "ssl_ciphers": RefusedFlag(_USE_PROXY),
    "root_path": RefusedFlag(_USE_PROXY),
    "middleware": RefusedFlag(_USE_PROXY),
    "speculative_model": RefusedFlag(_USE_DRAFT),
    "num_speculative_tokens": RefusedFlag(_USE_DRAFT),
    "spec_method": RefusedFlag(_USE_DRAFT),
    "spec_model": RefusedFlag(_USE_DRAFT),
    "spec_tokens": RefusedFlag(_USE_DRAFT),
    "ngram_prompt_lookup_max": RefusedFlag(_USE_PROMPT_LOOKUP),
    "ngram_prompt_lookup_min": RefusedFlag(_USE_PROMPT_LOOKUP),
    "rope_scaling": RefusedFlag(_EDIT_CONFIG),
    "rope_theta": RefusedFlag(_EDIT_CONFIG),
    "hf_overrides": RefusedFlag(_EDIT_CONFIG),
    "override_generation_config": RefusedFlag("make the change in a copy of generation_config.json"),
    "structured_outputs_config": RefusedFlag(
        "leave it out: llguidance is the backend, and each request sets its own whitespace"
    ),
    "tokenizer_revision": RefusedFlag("download that revision, and give its folder as --tokenizer"),
    "hf_token": RefusedFlag("set HF_TOKEN"),
    "tool_parser_plugin": RefusedFlag(),
    "reasoning_parser_plugin": RefusedFlag(),
    "logits_processors": RefusedFlag(),
    "kv_transfer_config": RefusedFlag(),
}
_SWITCH_OFF = ("false", "no", "off", "0")

IGNORED = _IGNORED_SWITCHES | _IGNORED_OPTIONS
REFUSED = _REFUSED_SWITCHES | _REFUSED_OPTIONS
ALL = [*IGNORED, *REFUSED]

# These three tell argparse how to read each flag.
SWITCHES = {*_IGNORED_SWITCHES, *_REFUSED_SWITCHES, "enable_log_requests"}
LISTS = {"cudagraph_capture_sizes", "logits_processors"}
SHORT_FLAGS = {
    "compilation_config": "-O",
    "data_parallel_address": "-dpa",
    "data_parallel_backend": "-dpb",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_multi_port_external_lb": "-dpm",
    "data_parallel_rank": "-dpn",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_size_local": "-dpl",
    "data_parallel_start_rank": "-dpr",
}


def ignore_or_refuse(name: str, value: object, display_name: str) -> None:
    """Logs why the flag is ignored, or raises `StartupError`. It never shows the value, which may be a key."""
    if value is None:
        return
    if name in IGNORED:
        log.info("%s has nothing to do here: %s", display_name, IGNORED[name])
        return

    refused = REFUSED[name]
    harmless_values = _SWITCH_OFF if name in _REFUSED_SWITCHES else refused.harmless_values
    if str(value).lower() in harmless_values:
        log.info("%s has nothing to do here: that value is how jaxserve always works", display_name)
        return
    problem = f"{display_name} is not supported"
    if refused.harmless_values:
        problem += f" except as {' or '.join(refused.harmless_values)}"
    raise StartupError(problem, refused.fix)
